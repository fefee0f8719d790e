"""Make a finished file or folder appear whole, and survive a power cut."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """A write that fails on a full disk does not say which disk."""
    try:
        yield
    except OSError as error:
        if error.filename or not error.errno:
            raise
        raise OSError(error.errno, os.strerror(error.errno), str(path.parent)) from None


def sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a folder
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def draft_of(path: Path) -> Path:
    """Readers never list a name that starts with a dot."""
    return path.with_name(f".{path.name}.draft")


def sync_whole(path: Path) -> None:
    """A file, or a folder and the files in it."""
    for file in path.iterdir() if path.is_dir() else ():
        sync(file)
    sync(path)


def publish(path: Path) -> None:
    """Rename `path`'s draft to it, with everything synced before and the name synced after."""
    draft = draft_of(path)
    sync_whole(draft)
    draft.replace(path)
    sync(path.parent)
