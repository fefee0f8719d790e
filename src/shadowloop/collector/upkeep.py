"""The collector's background work: assembling new facts, and compacting files."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from shadowloop.assembly.assembler import Assembler
from shadowloop.assembly.derived import Derived
from shadowloop.assembly.removals import is_posted
from shadowloop.collector.removal.housekeeping import housekeeping
from shadowloop.store.chores import Chores, surviving
from shadowloop.store.duty import Duty, is_held
from shadowloop.store.fact_reader import FactReader, Watermarks
from shadowloop.store.fact_writer import FactWriter

_ASSEMBLY_PAUSE_S = 0.25  # lets the next segment gather more than one commit
_POLL_S = 0.5  # for the commits of other processes
_IDLE_S = 5.0
_GRACE_S = 30.0
_UNASSEMBLED_S = 60.0
_QUIET_S = 15.0  # between passes that nothing calls for, where each request is paid for


class Commits:
    """This process's own, which need no look at the store to be known."""

    def __init__(self) -> None:
        self.made = threading.Event()
        self._last_s = time.monotonic()

    def note(self) -> None:
        self._last_s = time.monotonic()
        self.made.set()

    @property
    def are_idle(self) -> bool:
        return time.monotonic() - self._last_s > _IDLE_S


def assembling(derived: Derived, commits: Commits) -> Duty[None]:
    """Holds the assembler's lock for as long as it can, so that other processes only read."""
    return Duty(
        derived.store,
        "assembly",
        lambda: Assembler(derived),
        lambda assembler: _keeping_up(derived, assembler, commits),
    )


@contextmanager
def _keeping_up(derived: Derived, assembler: Assembler, commits: Commits) -> Iterator[None]:
    reader = FactReader(derived.store)
    seen: Watermarks | None = None
    seen_s, quiet_until_s = time.monotonic(), 0.0

    def one_pass() -> float:
        nonlocal seen, seen_s, quiet_until_s
        if seen is None:
            with surviving("deleting unused tables"):
                assembler.drop_unused_tables()
        else:
            commits.made.wait(max(_POLL_S, derived.store.poll_s))
        commits.made.clear()
        if (goal := reader.watermarks()) != seen:
            seen, seen_s = goal, time.monotonic()
        elif time.monotonic() < quiet_until_s and not is_posted(derived.store.shelf):
            return _ASSEMBLY_PAUSE_S
        quiet_until_s = 0.0  # so that a pass which fails is made again
        assembler.assemble(goal)
        assembler.tidy(idle=time.monotonic() - seen_s > _IDLE_S, grace_s=_GRACE_S)
        quiet_until_s = _quiet_until_s(derived)
        return _ASSEMBLY_PAUSE_S

    with Chores("assembly", one_pass) as chores:
        try:
            with housekeeping(derived):
                yield
        finally:
            chores.stopping.set()
            commits.made.set()
    if is_held(assembler):
        with surviving("assembly"):
            assembler.assemble(reader.watermarks())
            assembler.tidy(idle=True, grace_s=0)


@contextmanager
def compacting(derived: Derived, writer: FactWriter, commits: Commits) -> Iterator[None]:
    """Facts that wait for assembly are quicker to read unmerged, unless it has stood still."""
    assembled, moved_s, quiet_until_s = 0, time.monotonic(), 0.0
    pause_s = 2 * max(_POLL_S, derived.store.poll_s)

    def one_merge() -> float:
        nonlocal assembled, moved_s, quiet_until_s
        if commits.are_idle and time.monotonic() < quiet_until_s:
            return pause_s
        reached = derived.watermarks().get(writer.name, 0)
        if reached != assembled or commits.are_idle:
            assembled, moved_s = reached, time.monotonic()
        stands_still = time.monotonic() - moved_s > _UNASSEMBLED_S
        is_idle = commits.are_idle
        has_merged = writer.compact(up_to=None if stands_still else assembled, idle=is_idle)
        quiet_until_s = _quiet_until_s(derived) if is_idle and not has_merged else 0.0
        return pause_s

    with Chores("compaction", one_merge):
        yield
    with surviving("compaction"):
        writer.tidy()


def _quiet_until_s(derived: Derived) -> float:
    return time.monotonic() + _QUIET_S if derived.store.shelf.is_shared else 0.0
