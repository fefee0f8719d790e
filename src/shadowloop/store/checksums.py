"""The checksums of a segment's files. DuckDB reads a changed byte as another value."""

import zlib
from collections.abc import Collection
from functools import lru_cache
from pathlib import Path

import orjson

from shadowloop.records.errors import DamageError
from shadowloop.store.notes import seal, unseal

_LIST = "checksums.json"
_CHUNK_BYTES = 2**20


def write_checksums(folder: Path) -> None:
    checksums = {file.name: _checksum(file) for file in folder.iterdir()}
    (folder / _LIST).write_bytes(seal(orjson.dumps(checksums)))


def whole_files(folder: Path, names: Collection[str]) -> dict[str, str]:
    """The paths of those of these files that were written. Each is read only once in a process.

    Raises `DamageError` or `FileNotFoundError`.
    """
    listed = _listed(folder / _LIST, _identity(folder / _LIST))
    files = {name: folder / name for name in names if name in listed}
    for name, file in files.items():
        _compare(file, _kept_checksum(file, _identity(file)), listed[name])
    return {name: str(file) for name, file in files.items()}


def check_anew(folder: Path) -> None:
    """Every file, since a disk can change one that was whole, and leave its times as they were."""
    for name, expected in _read_list(folder / _LIST).items():
        _compare(folder / name, _checksum(folder / name), expected)


def _compare(file: Path, found: int, expected: int) -> None:
    if found != expected:
        raise DamageError(f"the checksum of {file.name} does not match")


def _identity(file: Path) -> tuple[int, ...]:
    status = file.stat()
    return status.st_ino, status.st_size, status.st_ctime_ns


@lru_cache(maxsize=256)
def _listed(file: Path, identity: tuple[int, ...]) -> dict[str, int]:
    return _read_list(file)


@lru_cache(maxsize=4096)
def _kept_checksum(file: Path, identity: tuple[int, ...]) -> int:
    return _checksum(file)


def _read_list(file: Path) -> dict[str, int]:
    checksums: dict[str, int] = orjson.loads(unseal(file.read_bytes()))
    return checksums


def _checksum(file: Path) -> int:
    checksum = 0
    with file.open("rb", buffering=0) as content:
        while chunk := content.read(_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
