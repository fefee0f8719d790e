"""Checksums of whole files. Parquet's own leave out its footer, and DuckDB heeds none of them.

A segment lists those of its files. A file of facts holds its own, in its metadata.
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

_BLANK = b"00000000"  # a file's own checksum is that of the file with these in its place
BLANK_CHECKSUM = {b"shadowloop.crc32": _BLANK}
_OWN_CHECKSUM = re.compile(rb".*shadowloop\.crc32\x18\x08([0-9a-f]{8})", re.DOTALL)  # in Thrift
_TAIL_BYTES = 1024
_LIST = "checksums.json"
_CHUNK_BYTES = 2**20


def write_checksums(folder: Path) -> None:
    checksums = {file.name: _checksum(file) for file in folder.iterdir() if file.name != _LIST}
    (folder / _LIST).write_bytes(encode_state(orjson.dumps(checksums)))


def whole_files(folder: Path, names: Collection[str]) -> dict[str, str]:
    """The paths of those of these files that were written. Each is read only once in a process.

    Raises `DamageError` or `FileNotFoundError`.
    """
    listed = _listed(folder / _LIST, identity(folder / _LIST))
    files = {name: folder / name for name in names if name in listed}
    for name, file in files.items():
        _compare(file, _kept_checksum(file, identity(file)), listed[name])
    return {name: str(file) for name, file in files.items()}


def check_anew(folder: Path) -> None:
    """Every file, since a disk can change one that was whole, and leave its times as they were."""
    for name, expected in _read_list(folder / _LIST).items():
        _compare(folder / name, _checksum(folder / name), expected)


def fill_in_checksum(file: Path) -> None:
    """Of a Parquet file whose metadata ends with `BLANK_CHECKSUM`."""
    with file.open("r+b") as content:
        found = _find_own(content)
        assert found is not None
        checksum = _crc32(content)
        content.seek(found[0])
        content.write(b"%08x" % checksum)


def check_own_checksum(file: Path) -> bool:
    """False if it has none. Raises `DamageError`. A sound file is read only once in a process."""
    return _check_own(file, identity(file))


@lru_cache(maxsize=1024)
def _check_own(file: Path, identity: tuple[int, ...]) -> bool:
    with file.open("rb") as content:
        if (found := _find_own(content)) is None:
            return False
        at, expected = found
        before = zlib.crc32(_BLANK, _crc32(content, at))
        content.seek(at + len(_BLANK))
        _compare(file, zlib.crc32(content.read(), before), expected)
    return True


def _find_own(content: BinaryIO) -> tuple[int, int] | None:
    """Where it is, and what it says."""
    start = content.seek(max(content.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
    found = _OWN_CHECKSUM.match(content.read())
    return (start + found.start(1), int(found[1], 16)) if found else None


def _compare(file: Path, found: int, expected: int) -> None:
    if found != expected:
        raise DamageError(f"the checksum of {file.name} does not match")


def identity(file: Path) -> tuple[int, ...]:
    """It changes when another file takes the name."""
    status = file.stat()
    return status.st_ino, status.st_size, status.st_ctime_ns


@lru_cache(maxsize=256)
def _listed(file: Path, edition: tuple[int, ...]) -> dict[str, int]:
    return _read_list(file)


@lru_cache(maxsize=4096)
def _kept_checksum(file: Path, edition: tuple[int, ...]) -> int:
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
