"""The collector's background work: assembling new facts, and compacting files."""

import logging
import threading
import time
from collections.abc import Callable

from filelock import Timeout

from shadowloop.assembly.assembler import Assembler
from shadowloop.assembly.derived import Derived
from shadowloop.records.errors import ShadowloopError
from shadowloop.store.fact_reader import FactReader
from shadowloop.store.fact_writer import FactWriter

log = logging.getLogger(__name__)

_ASSEMBLY_PAUSE_S = 0.25  # lets the next segment gather more than one commit
_POLL_S = 0.5  # for the commits of other processes
_IDLE_S = 5.0
_GRACE_S = 30.0
_AFTER_ERROR_S = 5.0


class Upkeep:
    """Holds the assembler's lock for as long as it runs, so that other commands only read."""

    def __init__(self, derived: Derived, writer: FactWriter) -> None:
        self._derived = derived
        self._writer = writer
        self._committed = threading.Event()
        self._stopping = threading.Event()
        self._last_commit = time.monotonic()
        # When the oldest commit was made of those that wait for a pass, and of those in it.
        self._waiting_since: float | None = self._last_commit
        self._assembling_since: float | None = None
        self._threads = [
            threading.Thread(target=self._assemble, name="assembler", daemon=True),
            threading.Thread(target=self._compact, name="compactor", daemon=True),
        ]

    def __enter__(self) -> "Upkeep":
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self._committed.set()
        for thread in self._threads:
            thread.join()
        self._survive(self._writer.tidy)

    def note_commit(self) -> None:
        self._last_commit = time.monotonic()
        self._waiting_since = self._waiting_since or self._last_commit
        self._committed.set()

    def lag_s(self) -> float:
        """How long the oldest of this process's commits that the tables lack has waited."""
        since = self._assembling_since or self._waiting_since
        return time.monotonic() - since if since else 0.0

    @property
    def _idle(self) -> bool:
        return time.monotonic() - self._last_commit > _IDLE_S

    def _assemble(self) -> None:
        while not self._stopping.is_set():
            try:
                with Assembler(self._derived, wait_s=_POLL_S) as assembler:
                    self._keep_up(assembler)
            except Timeout:
                continue  # a command is catching up

    def _keep_up(self, assembler: Assembler) -> None:
        reader = FactReader(self._derived.store)

        def one_pass(last: bool = False) -> None:
            self._assembling_since = self._assembling_since or self._waiting_since
            self._waiting_since = None
            assembler.assemble(reader.watermarks())
            self._assembling_since = None
            assembler.tidy(idle=last or self._idle, grace_s=0 if last else _GRACE_S)

        self._survive(assembler.drop_unused_tables)
        while not self._stopping.is_set():
            self._committed.clear()
            self._survive(one_pass)
            self._stopping.wait(_ASSEMBLY_PAUSE_S)
            self._committed.wait(_POLL_S)
        self._survive(lambda: one_pass(last=True))

    def _compact(self) -> None:
        def one_merge() -> None:
            # Facts that wait for assembly are left alone: they are quicker to read unmerged.
            assembled = self._derived.watermarks().get(self._writer.name, 0)
            self._writer.compact(up_to=assembled, idle=self._idle)

        while not self._stopping.wait(_POLL_S * 2):
            self._survive(one_merge)

    def _survive(self, work: Callable[[], None]) -> None:
        """Receiving goes on whatever happens here: the facts are safe, and this can be redone."""
        try:
            work()
        except (ShadowloopError, OSError) as error:
            log.error("%s", error)
            self._stopping.wait(_AFTER_ERROR_S)
        except Exception:
            log.exception("background work failed, and will be tried again")
            self._stopping.wait(_AFTER_ERROR_S)
