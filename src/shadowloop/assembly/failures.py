"""Tell those who wait for an assembler why it does not get on."""

import contextlib
import copy
import shutil
import time
import uuid
from collections.abc import Iterator

from shadowloop.assembly.derived import Derived
from shadowloop.records.errors import StoreError
from shadowloop.store.chores import AFTER_ERROR_S

_WORK = "assembly"
_FULL_BELOW_BYTES = 4 * 2**20  # A failed write gives its draft's room back, so some is left free.


@contextlib.contextmanager
def noting_failure(derived: Derived) -> Iterator[None]:
    try:
        with derived.store.troubles.noting(_WORK):
            yield
    except (StoreError, OSError) as error:
        # A lost lock or a bucket that is away says nothing of the next holder's work.
        is_passing = isinstance(error, OSError) and (
            derived.store.shelf.is_shared or not error.errno
        )
        if not is_passing:
            with contextlib.suppress(OSError):
                derived.store.shelf.write(_note(derived), f"{uuid.uuid4().hex} {error}".encode())
        raise


class FailureWatch:
    """Only a failure after the first `check` counts, since an earlier one may have been mended."""

    def __init__(self, derived: Derived) -> None:
        self._derived = derived
        self._began_s = time.monotonic()
        self._before: tuple[Exception | None, str] | None = None

    def check(self) -> None:
        store = self._derived.store
        own, noted = store.troubles.of(_WORK), self._noted()
        own_before, noted_before = self._before = self._before or (own, noted)
        if own and own is not own_before:
            raise copy.copy(own)
        if noted and noted != noted_before:
            raise StoreError(noted.partition(" ")[2])
        # On a full disk no note can be left.
        is_long = time.monotonic() - self._began_s > 2 * AFTER_ERROR_S
        if (
            is_long
            and not store.shelf.is_shared
            and shutil.disk_usage(store.root).free < _FULL_BELOW_BYTES
        ):
            raise OSError(f"the disk of {store.place} is full, so new facts are not assembled")

    def _noted(self) -> str:
        try:
            return self._derived.store.shelf.read(_note(self._derived)).decode(errors="replace")
        except FileNotFoundError:
            return ""


def _note(derived: Derived) -> str:
    return f"{derived.segments.folder}/failure.txt"
