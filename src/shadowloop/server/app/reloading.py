"""Applies an edited configuration to a running `serve`.

A `Warehouse` never changes, so an edit makes a new one. `LiveConfig` lets every part check it, and
publishes it only if all of them agree. A part then reads it from there, or is started again with it
by `Restarting`. The listeners and the writer of facts use no configuration, and never stop.
"""

import gc
import logging
import os
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Generic, Self, TypeVar

from shadowloop.records.errors import InputError, ShadowloopError, StoreError
from shadowloop.records.privacy import Privacy
from shadowloop.rules.masking.masker import Masker
from shadowloop.server.analytics.queries import limit_memory
from shadowloop.server.config.root import Config
from shadowloop.server.config.watch import ConfigWatch
from shadowloop.server.pipeline.assembler import catch_up
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.storage.tasks import AFTER_ERROR_S, PeriodicTask

log = logging.getLogger(__name__)

T = TypeVar("T")

_POLL_S = 0.25
_FINISH_S = 5.0
_MAX_PROBLEM_LENGTH = 500
_QUOTED_VALUE = re.compile(r" \(found .*\)$", re.DOTALL)
_SECRET_VARIABLE = re.compile(r"KEY|TOKEN|SECRET|PASSWORD|WEBHOOK|URL", re.IGNORECASE)
_MIN_SECRET_LENGTH = 8


class LiveConfig:
    """The configuration in force, with the reason why the last edit was refused, if it was."""

    def __init__(self, warehouse: Warehouse) -> None:
        limit_memory(warehouse)
        self.newest = warehouse
        self.readable = warehouse
        """The newest warehouse whose tables are built. Readers use it during a rebuild."""
        self.problem: str | None = None
        self.checks: list[Callable[[Warehouse], object]] = []
        """Each raises `InputError` for a configuration that it cannot run, and changes nothing."""
        self.preparations: list[Callable[[Warehouse], object]] = []
        """What is done after all checks have passed, and before the edit is published."""

    @property
    def notice(self) -> str | None:
        """What the pages and the probes say, unless the file is in force as it stands."""
        if self.problem:
            return (
                f"The edited configuration was refused, and the old one is in use: {self.problem}"
            )
        if self.readable.key != self.newest.key:
            return (
                "The tables are being rebuilt for the edited configuration. Until then, pages, "
                "verdicts and alerts follow the old one."
            )
        return None

    def prepare_each(self, prepare: Callable[[Warehouse], object]) -> None:
        """Call `prepare` for the configuration in force, and before each later one is."""
        prepare(self.newest)
        self.preparations.append(prepare)

    def watching(self, watch: ConfigWatch) -> PeriodicTask:
        """Return the task that applies each edit."""
        return PeriodicTask(
            "reloading", lambda: self.reload(watch), self._build_tables, finish_s=_FINISH_S
        )

    def reload(self, watch: ConfigWatch) -> float:
        """Apply or refuse an edit, if one is due. Return the pause before the next look."""
        try:
            if (config := watch.poll(self.newest.config)) is not None:
                if config is not self.newest.config:
                    self._apply(config)
                watch.accept()
                self.problem = None
                log.info("Applied the configuration in %s", watch.path)
        except (OSError, StoreError) as error:
            self._refuse(watch, f"it will be tried again, since the store failed: {error}")
            watch.retry()
            return AFTER_ERROR_S
        except Exception as error:  # noqa: BLE001 (no edit may stop the server)
            is_known = isinstance(error, InputError)
            self._refuse(watch, str(error) if is_known else f"{type(error).__name__}: {error}")
        return _POLL_S

    def _apply(self, config: Config) -> None:
        warehouse = Warehouse(self.newest.store, config, self.newest.cluster)
        limit_memory(warehouse)
        for step in (*self.checks, *self.preparations):
            step(warehouse)
        self.newest = warehouse

    def _refuse(self, watch: ConfigWatch, cause: str) -> None:
        cause = cause.removeprefix(f"{watch.path}: ").replace(self.newest.store.place + "/", "")
        problem = f"{watch.path.name}: {_without_secrets(cause)}"
        if problem != self.problem:
            self.problem = problem
            log.error("%s", self.notice)

    def _build_tables(self) -> float:
        newest = self.newest
        if newest.key != self.readable.key:
            log.info("Rebuilding the tables for the edited configuration")
            try:
                catch_up(newest)
            except (ShadowloopError, OSError) as error:  # Readers then get this error themselves.
                log.error("the tables cannot be rebuilt: %s", error)
        if newest is not self.readable:
            self.readable = newest
            gc.collect()  # Earlier parts hold cycles, and `serve` seldom collects old objects.
        return _POLL_S


def _without_secrets(cause: str) -> str:
    """Return a cause that anyone may read, since the probes need no token.

    A mistyped value may be a key, and the user's code may raise with one.
    """
    cause = _QUOTED_VALUE.sub("", cause)
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(value) >= _MIN_SECRET_LENGTH:
            cause = cause.replace(value, f"${name}")
    return " ".join(Masker(Privacy()).text(cause).split())[:_MAX_PROBLEM_LENGTH]


class Restarting(Generic[T]):
    """Runs a part during a `with` block, and starts it again whenever `source` gives a new value.

    Each has a thread of its own, so a part that is slow to stop holds up no other. With
    `settings`, it starts again only when what that returns has changed.

    Example:
        with Restarting("alerting", lambda: live.readable, partial(AlertService, base_url=url)):
            serve_forever()
    """

    current: T
    """What the newest start made."""

    def __init__(
        self,
        name: str,
        source: Callable[[], Warehouse],
        start: Callable[[Warehouse], AbstractContextManager[T]],
        settings: Callable[[Warehouse], object] = lambda warehouse: warehouse,
    ) -> None:
        self._settings = settings
        self._source = source
        self._start = start
        self._started_with: object = None
        self._part = ExitStack()
        self._task = PeriodicTask(name, self._follow)

    def __enter__(self) -> Self:
        self._follow()
        self._task.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._task.__exit__()
        self._part.close()

    def _follow(self) -> float:
        if self._settings(self._source()) != self._started_with:
            self._part.close()
            warehouse = self._source()
            self.current = self._part.enter_context(self._start(warehouse))
            self._started_with = self._settings(warehouse)
        return _POLL_S
