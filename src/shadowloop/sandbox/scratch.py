"""Temporary folders that do not outlast a killed process for long."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

_PREFIX = "shadowloop-scratch-"
_LOCK_FILE, _FILES_FOLDER = "lock", "files"


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """Make a private folder in `parent`, or in the system's folder for temporary files."""
    delete_abandoned_scratch(parent)
    with _temporary_directory(parent) as name:
        folder = Path(name).resolve()
        with FileLock(folder / _LOCK_FILE, thread_local=False):
            (folder / _FILES_FOLDER).mkdir()
            yield folder / _FILES_FOLDER


def delete_abandoned_scratch(parent: Path | None = None) -> None:
    """Delete this user's scratch folders whose processes are gone."""
    # The inner folder is made under the lock, so a folder without it may not be locked yet.
    for files in Path(parent or tempfile.gettempdir()).glob(f"{_PREFIX}*/{_FILES_FOLDER}"):
        folder = files.parent
        with contextlib.suppress(OSError):  # This includes filelock's `Timeout`.
            if folder.is_symlink() or (os.name != "nt" and folder.stat().st_uid != os.getuid()):
                continue
            with FileLock(folder / _LOCK_FILE, blocking=False):
                pass
            # A temporary directory's clean-up also copes with read-only files.
            with _temporary_directory(parent) as trash:
                folder.rename(Path(trash, _FILES_FOLDER))


def _temporary_directory(parent: Path | None) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent, ignore_cleanup_errors=True)
