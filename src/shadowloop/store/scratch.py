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
def scratch_folder() -> Iterator[Path]:
    """Making one deletes this user's others whose processes are gone."""
    _delete_abandoned()
    with tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True) as name:
        folder = Path(name).resolve()
        with FileLock(folder / _LOCK, thread_local=False):
            (folder / _INSIDE).mkdir()
            yield folder / _INSIDE


def _delete_abandoned() -> None:
    # Only one with something inside is known to have been locked.
    for inside in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_INSIDE}"):
        folder = inside.parent
        with contextlib.suppress(OSError):  # `Timeout` is one
            if folder.is_symlink() or (os.name != "nt" and folder.stat().st_uid != os.getuid()):
                continue
            with FileLock(folder / _LOCK, blocking=False):
                pass
            # Its clean-up also copes with what a candidate has made read-only.
            with tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True) as gone:
                folder.rename(Path(gone, _INSIDE))
