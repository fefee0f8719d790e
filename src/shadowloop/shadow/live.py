"""The shadow role of `serve`. One process at a time finds the work; the others stand by."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Self

from shadowloop.assembly.derived import Derived
from shadowloop.shadow.background import in_background
from shadowloop.shadow.following import Following, judges_of
from shadowloop.shadow.pairings import pairings_of
from shadowloop.shadow.served import DISPATCH_LOCK, announce, served_digests
from shadowloop.shadow.worker import mirror_for
from shadowloop.store.committer import Committer
from shadowloop.store.duty import Duty, Held, holding


class LiveShadows:
    def __init__(self, derived: Derived, committer: Committer, *, is_alone: bool) -> None:
        """Raises `InputError` for a candidate or judge that cannot be run as configured."""
        self._derived = derived
        self._committer = committer
        self._is_alone = is_alone
        self._parts = ExitStack()
        config = derived.config
        for agent in config.agents:
            for pairing in pairings_of(agent, config, None):
                mirror_for(pairing, config)
            judges_of(derived, committer, agent)

    def __enter__(self) -> Self:
        derived = self._derived
        if served_digests(derived.config):
            take = partial(holding, derived.store, DISPATCH_LOCK)
            self._parts.enter_context(Duty(derived.store, "shadowing", take, self._follow))
        elif not self._is_alone:
            announce(derived.config, self._committer, "took_over")
        return self

    def __exit__(self, *_: object) -> None:
        self._parts.close()

    @contextmanager
    def _follow(self, held: Held) -> Iterator[None]:
        if not self._is_alone:
            announce(self._derived.config, self._committer, "took_over")
        with in_background("shadows", Following(self._derived, self._committer, held).run):
            yield
