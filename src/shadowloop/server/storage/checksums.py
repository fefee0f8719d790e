"""Checksums of whole files.

Parquet's own checksums leave out the footer, and DuckDB verifies none of them. So a segment lists
the checksums of its files, and a file of facts holds its own checksum in its metadata.
"""

import os
import re
import sys
import zlib
from collections.abc import Collection
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

import orjson

from shadowloop.records.errors import DamageError
from shadowloop.server.storage.state_files import decode_state, encode_state

_BLANK = b"00000000"
"""A file's embedded checksum is computed with these bytes in its place."""
BLANK_CHECKSUM = {b"shadowloop.crc32": _BLANK}
# The metadata is in Thrift, which puts a type and a length between the key and its value.
_EMBEDDED_CHECKSUM = re.compile(rb".*shadowloop\.crc32\x18\x08([0-9a-f]{8})", re.DOTALL)
_TAIL_BYTES = 1024
_LIST_FILE = "checksums.json"
_CHUNK_BYTES = 2**20


def write_checksums(folder: Path) -> None:
    """Write the list of the checksums of the files in `folder`."""
    checksums = {file.name: _checksum(file) for file in folder.iterdir() if file.name != _LIST_FILE}
    (folder / _LIST_FILE).write_bytes(encode_state(orjson.dumps(checksums)))


def verified_files(folder: Path, names: Collection[str]) -> dict[str, str]:
    """Return the path of each of these files that the folder's list names, after verifying it.

    Each file is read only once in a process. Raises `DamageError` or `FileNotFoundError`.
    """
    listed = _cached_list(folder / _LIST_FILE, identity(folder / _LIST_FILE))
    files = {name: folder / name for name in names if name in listed}
    for name, file in files.items():
        _compare(file, _cached_checksum(file, identity(file)), listed[name])
    return {name: str(file) for name, file in files.items()}


def verify_folder(folder: Path) -> None:
    """Verify every file in the folder, without the cache.

    A disk can corrupt a file that was sound, and leave its times as they were.
    """
    for name, expected in _read_list(folder / _LIST_FILE).items():
        _compare(folder / name, _checksum(folder / name), expected)


def embed_checksum(file: Path) -> None:
    """Embed its checksum in a Parquet file whose metadata ends with `BLANK_CHECKSUM`."""
    with file.open("r+b") as content:
        found = _find_embedded(content)
        assert found is not None
        checksum = _crc32(content)
        content.seek(found[0])
        content.write(b"%08x" % checksum)


def verify_embedded_checksum(file: Path) -> bool:
    """Verify a file's embedded checksum, and return False if it has none.

    A sound file is read only once in a process. Raises `DamageError`.
    """
    return _verify_embedded(file, identity(file))


def identity(file: Path) -> tuple[int, ...]:
    """Return a value that changes when another file takes this name."""
    status = file.stat()
    return status.st_ino, status.st_size, status.st_ctime_ns


@lru_cache(maxsize=1024)
def _verify_embedded(file: Path, identity: tuple[int, ...]) -> bool:
    with file.open("rb") as content:
        if (found := _find_embedded(content)) is None:
            return False
        at, expected = found
        before = zlib.crc32(_BLANK, _crc32(content, at))
        content.seek(at + len(_BLANK))
        _compare(file, zlib.crc32(content.read(), before), expected)
    return True


def _find_embedded(content: BinaryIO) -> tuple[int, int] | None:
    """Return the offset and the value of the embedded checksum."""
    start = content.seek(max(content.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
    found = _EMBEDDED_CHECKSUM.match(content.read())
    return (start + found.start(1), int(found[1], 16)) if found else None


def _compare(file: Path, found: int, expected: int) -> None:
    if found != expected:
        raise DamageError(f"the checksum of {file.name} does not match")


@lru_cache(maxsize=256)
def _cached_list(file: Path, identity: tuple[int, ...]) -> dict[str, int]:
    return _read_list(file)


@lru_cache(maxsize=4096)
def _cached_checksum(file: Path, identity: tuple[int, ...]) -> int:
    return _checksum(file)


def _read_list(file: Path) -> dict[str, int]:
    checksums: dict[str, int] = orjson.loads(decode_state(file.read_bytes()))
    return checksums


def _checksum(file: Path) -> int:
    with file.open("rb") as content:
        return _crc32(content)


def _crc32(content: BinaryIO, up_to: int = sys.maxsize) -> int:
    content.seek(0)
    checksum = 0
    while chunk := content.read(min(_CHUNK_BYTES, up_to - content.tell())):
        checksum = zlib.crc32(chunk, checksum)
    return checksum
