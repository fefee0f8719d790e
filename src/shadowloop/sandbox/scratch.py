"""Temporary folders that do not outlast a killed process for long."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

_PREFIX = "shadowloop-scratch-"
_LOCK, _INSIDE = "lock", "files"


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Make a private folder in `parent`, or in the system's folder for temporary files."""
    delete_abandoned_scratch(parent)
    with _temporary_directory(parent) as name:
        folder = Path(name).resolve()
        with FileLock(folder / _LOCK, thread_local=False):
            (folder / _INSIDE).mkdir()
            yield folder / _INSIDE


def delete_abandoned_scratch(parent: Path | None = None) -> None:
    """Delete this user's scratch folders whose processes are gone."""
    # Only one with something inside is known to have been locked.
    for inside in Path(parent or tempfile.gettempdir()).glob(f"{_PREFIX}*/{_INSIDE}"):
        folder = inside.parent
        with contextlib.suppress(OSError):  # `Timeout` is one
            if folder.is_symlink() or (os.name != "nt" and folder.stat().st_uid != os.getuid()):
                continue
            with FileLock(folder / _LOCK, blocking=False):
                pass
            # Its clean-up also copes with what a candidate has made read-only.
            with _temporary_directory(parent) as gone:
                folder.rename(Path(gone, _INSIDE))


def _temporary_directory(parent: Path | None) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent, ignore_cleanup_errors=True)
