"""Live traffic as the quick rules see it: each agent's newest runs, and what is usual for it."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shadowloop.records.runs import RULES, WARNING_RULES
from shadowloop.server.analytics.cache import TimeAllowance
from shadowloop.server.analytics.queries import (
    Connection,
    Queries,
    Row,
    execute,
    sql_text,
    with_tables,
)
from shadowloop.server.pipeline.assembler import catch_up
from shadowloop.server.pipeline.warehouse import Warehouse

_SQL = Queries("shadowloop.server.alerts.rules")
_CORRECTED_RUNS = "runs_by_server_clock"


def query(
    warehouse: Warehouse, name: str, tables: Collection[str], **parameters: object
) -> list[Row]:
    def read(connection: Connection) -> list[Row]:
        if _CORRECTED_RUNS in sql_text(name, _SQL.package):
            execute(connection, _CORRECTED_RUNS)
        return _SQL.rows(connection, name, **parameters)

    return with_tables(warehouse, tables, read)


DAY_S = 86_400
WEEK_S = 7 * DAY_S
PROMPT_S = 3600  # a run that arrives later than this after its end was imported, or held up

_TRIP_RULES = [rule for rule in RULES if rule not in WARNING_RULES]
RECENT_S = 2 * DAY_S
NEWEST_RUNS = 1000
_ENOUGH_FOR_A_TAIL = 30
UNUSUAL_S = 300  # the newest runs are no part of what is usual
_USUAL_KEPT_S = 300
_USUAL_COST = 0.02  # the most of its time that the thread spends on reading a week


class LiveFinding(NamedTuple):
    rule: str
    step: int | None
    is_assertion: bool


class LiveRun(NamedTuple):
    """Times are seconds since 1970. `active_s` is its end, or else its latest sign of life."""

    run_id: str
    conversation: str
    started_s: float
    active_s: float
    duration_s: float | None = None
    steps: int = 0
    complete: bool = True
    findings: Sequence[LiveFinding] = ()


class FindingBaseline(NamedTuple):
    rule: str
    is_assertion: bool
    conversations: int
    first_s: float


@dataclass(frozen=True)
class TrafficBaseline:
    """The week up to `until_s`."""

    until_s: float = 0.0
    conversations: int = 0
    first_s: float | None = None
    p95_s: float | None = None
    findings: Sequence[FindingBaseline] = ()


@dataclass(frozen=True)
class LiveTraffic:
    """`runs` are newest first."""

    agent: str
    runs: Sequence[LiveRun]
    usual: TrafficBaseline = TrafficBaseline()
    last_look_s: float = math.inf

    def news_since_s(self, now_s: float, window_s: float) -> float:
        """Return the start of the window, or of the time since the last look if that is longer.

        What happened while looks were held up, as by a rebuild, must still raise its alert.
        """
        return min(now_s - window_s, self.last_look_s)


class TrafficReader:
    """Reads the store only when it has changed. One thread uses it."""

    def __init__(self, warehouse: Warehouse) -> None:
        self._warehouse = warehouse
        self._runs: Mapping[str, Sequence[LiveRun]] = {}
        self._runs_progress: object = None
        self._usual: Mapping[str, TrafficBaseline] = {}
        self._usual_progress: object = None
        self._usual_allowance = TimeAllowance(_USUAL_COST, _USUAL_KEPT_S)
        self._read_s = self._last_look_s = math.inf

    def read(self, now_s: float) -> list[LiveTraffic]:
        if now_s != self._read_s:  # the rules of one round share a look
            catch_up(self._warehouse)
            self._refresh(self._warehouse.progress().rows, now_s)
            self._last_look_s, self._read_s = self._read_s, now_s
        return [
            LiveTraffic(agent, runs, self._usual.get(agent, TrafficBaseline()), self._last_look_s)
            for agent, runs in sorted(self._runs.items())
        ]

    def _refresh(self, progress: object, now_s: float) -> None:
        if progress != self._runs_progress:
            self._runs, self._runs_progress = self._read_runs(now_s), progress
        began_s = time.monotonic()
        if progress != self._usual_progress and self._usual_allowance.permits(began_s):
            self._usual, self._usual_progress = self._read_usual(now_s), progress
            self._usual_allowance.spend(began_s, time.monotonic())

    def _read_runs(self, now_s: float) -> dict[str, list[LiveRun]]:
        rows = query(
            self._warehouse,
            "recent",
            ("runs", "steps", "findings"),
            since_s=now_s - RECENT_S,
            most=NEWEST_RUNS,
            trip_rules=_TRIP_RULES,
        )
        going = {
            run.run_id: run for runs in self._runs.values() for run in runs if not run.complete
        }
        by_agent = defaultdict(list)
        for row in rows:
            by_agent[row["agent"]].append(_live_run(row, going.get(row["run_id"]), now_s))
        for runs in by_agent.values():
            runs.sort(key=lambda run: -run.active_s)
        return by_agent

    def _read_usual(self, now_s: float) -> dict[str, TrafficBaseline]:
        until_s = now_s - UNUSUAL_S
        rows = query(
            self._warehouse,
            "usual",
            ("runs", "findings"),
            since_s=now_s - WEEK_S,
            until_s=until_s,
            enough=_ENOUGH_FOR_A_TAIL,
            trip_rules=_TRIP_RULES,
        )
        return {
            row["agent"]: TrafficBaseline(
                until_s,
                row["conversations"],
                row["first_s"],
                row["p95_s"],
                [FindingBaseline(**found) for found in row["findings"] or ()],
            )
            for row in rows
        }


def _live_run(row: Row, before: LiveRun | None, now_s: float) -> LiveRun:
    """The tables do not say when an unfinished run last moved, but a new step shows that it did."""
    active_s = row["active_s"]
    if before and not row["complete"] and row["received_s"] - row["started_s"] < PROMPT_S:
        active_s = now_s if row["steps"] > before.steps else max(active_s, before.active_s)
    return LiveRun(
        row["run_id"],
        row["conversation"],
        row["started_s"],
        active_s,
        row["duration_s"],
        row["steps"],
        row["complete"],
        [LiveFinding(**found) for found in row["findings"] or ()],
    )


_KEPT_S = 3 * WEEK_S


@dataclass(frozen=True)
class TrafficRate:
    """`begun` counts the conversations that began in each of `minutes_s`, which are in order."""

    agent: str
    last_s: float
    minutes_s: NDArray[np.float64]
    begun: NDArray[np.int64]

    def between(self, start_s: float, end_s: float) -> int:
        first, last = np.searchsorted(self.minutes_s, (start_s, end_s))
        return int(self.begun[first:last].sum())


class TrafficRateReader:
    """Agents that are known only from imports have no pace. Lanes share it."""

    def __init__(self, warehouse: Warehouse) -> None:
        self._warehouse = warehouse
        self._lock = threading.Lock()
        self._paces: list[TrafficRate] = []
        self._progress: object = None
        self._read_s = 0.0

    def read(self, now_s: float) -> list[TrafficRate]:
        with self._lock:
            if now_s != self._read_s:  # the rules of one round share a look
                catch_up(self._warehouse)
                if (progress := self._warehouse.progress().recordings) != self._progress:
                    self._paces, self._progress = self._query(now_s), progress
                self._read_s = now_s
            return self._paces

    def live_agents(self, now_s: float) -> list[str]:
        return sorted(pace.agent for pace in self.read(now_s) if now_s - pace.last_s < WEEK_S)

    def _query(self, now_s: float) -> list[TrafficRate]:
        times = {"since_s": now_s - _KEPT_S, "now_s": now_s, "prompt_s": PROMPT_S}
        return [
            TrafficRate(
                row["agent"], row["last_s"], np.array(row["minutes_s"]), np.array(row["begun"])
            )
            for row in query(self._warehouse, "pace", ["runs"], **times)
        ]
