"""The live traffic that the quick rules read: each agent's newest runs, baseline and rate."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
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
    with_tables,
)
from shadowloop.server.pipeline.assembler import catch_up
from shadowloop.server.pipeline.warehouse import Warehouse

_SQL = Queries("shadowloop.server.alerts.rules")
_CORRECTED_RUNS = "runs_by_server_clock"

DAY_S = 86_400
WEEK_S = 7 * DAY_S
MAX_ARRIVAL_DELAY_S = 3600
"""A run that arrives later than this after its end was imported or held up, and is not live."""

_TRIP_RULES = [rule for rule in RULES if rule not in WARNING_RULES]
NEWEST_RUNS = 1000
_BUSY_CONVERSATIONS = 7 * NEWEST_RUNS
"""An agent with this many conversations in a week has its newest runs in `_BUSY_RECENT_S`."""

_BUSY_RECENT_S = 2 * DAY_S
MIN_USUAL_RUNS = 30
"""The fewest runs that show what duration or length of reply is usual."""

BASELINE_LAG_S = 300
"""The newest runs, of this many seconds, are no part of the baseline."""

_MAX_BASELINE_AGE_S = 300
_BASELINE_SHARE_OF_TIME = 0.02
"""The most of its time that the thread spends on reading the past week."""

_LABELS_SHARE_OF_TIME, _MAX_LABELS_AGE_S = 0.05, 60
_RATE_HISTORY_S = 3 * WEEK_S


class LiveFinding(NamedTuple):
    """A breaker trip or a broken assertion in a live run."""

    rule: str
    step: int | None
    is_assertion: bool


class LiveRun(NamedTuple):
    """A recent live run. Its times are in seconds since 1970."""

    run_id: str
    conversation: str
    started_s: float
    active_s: float
    """When it ended or, if it has not, when it was last active."""

    duration_s: float | None = None
    steps: int = 0
    complete: bool = True
    findings: Sequence[LiveFinding] = ()
    version: str | None = None
    marks: Sequence[str] = ()
    reply_length: int | None = None
    has_ended: bool = True
    """True also for a run that ended, and is not complete because some of its spans were lost."""

    is_live: bool = True
    """False for a run that was imported."""

    success: bool | None = None
    position: int = 0
    """Its conversation's place among all, from the newest. Only `LabelledRuns` has these two."""


class FindingBaseline(NamedTuple):
    """How many of the past week's conversations broke one rule, and when the first did."""

    rule: str
    is_assertion: bool
    conversations: int
    first_s: float | None
    first_ever_s: float
    """When the first in the whole store did."""


class VersionBaseline(NamedTuple):
    """One version's conversations in the past week, and how many of them have each mark."""

    version: str | None
    conversations: int
    first_s: float
    marks: Mapping[str, int]


class LabelledRuns(NamedTuple):
    """An agent's newest runs with a success label, newest first, and the past week's totals."""

    runs: Sequence[LiveRun] = ()
    conversations: int = 0
    failures: int = 0
    all_conversations: int = 0
    complained_s: float = 0.0
    """When feedback last reported a failure."""


@dataclass(frozen=True)
class TrafficBaseline:
    """What was usual for an agent in the week up to `until_s`."""

    until_s: float = 0.0
    conversations: int = 0
    first_s: float | None = None
    p95_s: float | None = None
    findings: Sequence[FindingBaseline] = ()
    versions: Sequence[VersionBaseline] = ()
    reply_quartiles: Iterable[float] | None = None

    def count(self, mark: str) -> int:
        """Return how many conversations have a mark."""
        return sum(version.marks.get(mark, 0) for version in self.versions)


@dataclass(frozen=True)
class LiveTraffic:
    """An agent's recent runs, newest first, with its baseline."""

    agent: str
    runs: Sequence[LiveRun]
    baseline: TrafficBaseline = TrafficBaseline()
    last_evaluation_s: float = math.inf
    labelled: LabelledRuns = field(default_factory=LabelledRuns)

    @cached_property
    def marked(self) -> Mapping[str, Sequence[LiveRun]]:
        """The runs that have each mark, newest first."""
        runs = defaultdict(list)
        for run in self.runs:
            for mark in run.marks:
                runs[mark].append(run)
        return dict(runs)

    def window_start_s(self, now_s: float, window_s: float) -> float:
        """Return the start of the window, or the time of the last evaluation if that is earlier.

        What happened while evaluations were held up, as by a rebuild, must still raise its alert.
        """
        return min(now_s - window_s, self.last_evaluation_s)


@dataclass(frozen=True)
class TrafficRate:
    """How many conversations an agent began in each minute of the past weeks."""

    agent: str
    last_s: float
    """When the agent was last active."""

    minutes_s: NDArray[np.float64]
    """The start of each minute in which a conversation began, in order."""

    begun: NDArray[np.int64]
    """The number of conversations for each of those minutes."""

    def between(self, start_s: float, end_s: float) -> int:
        """Return how many conversations began in a period."""
        first, last = np.searchsorted(self.minutes_s, (start_s, end_s))
        return int(self.begun[first:last].sum())


class TrafficReader:
    """Reads each agent's `LiveTraffic`, and caches it until the store changes.

    It is not thread-safe.
    """

    def __init__(self, warehouse: Warehouse) -> None:
        self._warehouse = warehouse
        self._runs: Mapping[str, Sequence[LiveRun]] = {}
        self._runs_progress: object = None
        self._baselines: Mapping[str, TrafficBaseline] = {}
        self._baseline_progress: object = None
        self._baseline_allowance = TimeAllowance(_BASELINE_SHARE_OF_TIME, _MAX_BASELINE_AGE_S)
        self._labelled: Mapping[str, LabelledRuns] = {}
        self._labelled_progress: object = None
        self._labelled_allowance = TimeAllowance(_LABELS_SHARE_OF_TIME, _MAX_LABELS_AGE_S)
        self._traffic: list[LiveTraffic] = []
        self._read_s = math.inf

    def read(self, now_s: float) -> list[LiveTraffic]:
        if now_s != self._read_s:  # The rules of one evaluation share one reading.
            catch_up(self._warehouse)
            self._refresh(self._warehouse.progress().rows, now_s)
            self._traffic = [
                LiveTraffic(
                    agent,
                    runs,
                    self._baselines.get(agent, TrafficBaseline()),
                    self._read_s,
                    self._labelled.get(agent, LabelledRuns()),
                )
                for agent, runs in sorted(self._runs.items())
            ]
            self._read_s = now_s
        return self._traffic

    def _refresh(self, progress: object, now_s: float) -> None:
        began_s = time.monotonic()
        if progress != self._baseline_progress and self._baseline_allowance.permits(began_s):
            self._baselines, self._baseline_progress = self._read_baselines(now_s), progress
            self._baseline_allowance.spend(began_s, time.monotonic())
        if progress != self._runs_progress:
            self._runs, self._runs_progress = self._read_runs(now_s), progress
        began_s = time.monotonic()
        if progress != self._labelled_progress and self._labelled_allowance.permits(began_s):
            self._labelled, self._labelled_progress = self._read_labelled(now_s), progress
            self._labelled_allowance.spend(began_s, time.monotonic())

    def _read_runs(self, now_s: float) -> dict[str, list[LiveRun]]:
        rows = query(
            self._warehouse,
            "recent",
            ("runs", "steps", "findings"),
            since_s=now_s - WEEK_S,
            busy_since_s=now_s - _BUSY_RECENT_S,
            busy_agents=[
                agent
                for agent, past in self._baselines.items()
                if past.conversations > _BUSY_CONVERSATIONS
            ],
            max_delay_s=MAX_ARRIVAL_DELAY_S,
            max_runs=NEWEST_RUNS,
            trip_rules=_TRIP_RULES,
        )
        unfinished = {
            run.run_id: run for runs in self._runs.values() for run in runs if not run.complete
        }
        by_agent = defaultdict(list)
        for row in rows:
            by_agent[row["agent"]].append(_live_run(row, unfinished.get(row["run_id"]), now_s))
        for runs in by_agent.values():
            runs.sort(key=lambda run: -run.active_s)
        return by_agent

    def _read_baselines(self, now_s: float) -> dict[str, TrafficBaseline]:
        until_s = now_s - BASELINE_LAG_S
        rows = query(
            self._warehouse,
            "baseline",
            ("runs", "findings"),
            since_s=now_s - WEEK_S,
            until_s=until_s,
            min_runs=MIN_USUAL_RUNS,
            trip_rules=_TRIP_RULES,
        )
        return {
            row["agent"]: TrafficBaseline(
                until_s,
                row["conversations"],
                row["first_s"],
                row["p95_s"],
                [FindingBaseline(**finding) for finding in row["findings"] or ()],
                [_version_baseline(version) for version in row["versions"]],
                row["reply_quartiles"],
            )
            for row in rows
        }

    def _read_labelled(self, now_s: float) -> dict[str, LabelledRuns]:
        rows = query(
            self._warehouse,
            "labelled",
            ["runs", "feedback"],
            since_s=now_s - WEEK_S,
            max_runs=NEWEST_RUNS,
            max_delay_s=MAX_ARRIVAL_DELAY_S,
        )
        runs = defaultdict(list)
        for row in rows:
            known = {name: row[name] for name in LiveRun._fields if name in row}
            runs[row["agent"]].append(LiveRun(**known))
        return {
            agent: LabelledRuns(runs[agent], *(row[name] for name in LabelledRuns._fields[1:]))
            for agent, row in {row["agent"]: row for row in rows}.items()
        }


class TrafficRateReader:
    """Reads each agent's `TrafficRate`. Several threads share it.

    An agent that is known only from imports has no rate.
    """

    def __init__(self, warehouse: Warehouse) -> None:
        self._warehouse = warehouse
        self._lock = threading.Lock()
        self._rates: list[TrafficRate] = []
        self._progress: object = None
        self._read_s = 0.0

    def read(self, now_s: float) -> list[TrafficRate]:
        with self._lock:
            if now_s != self._read_s:  # The rules of one evaluation share one reading.
                catch_up(self._warehouse)
                if (progress := self._warehouse.progress().recordings) != self._progress:
                    self._rates, self._progress = self._query(now_s), progress
                self._read_s = now_s
            return self._rates

    def live_agents(self, now_s: float) -> list[str]:
        """Return the agents that were active in the past week."""
        return sorted(rate.agent for rate in self.read(now_s) if now_s - rate.last_s < WEEK_S)

    def _query(self, now_s: float) -> list[TrafficRate]:
        times = {
            "since_s": now_s - _RATE_HISTORY_S,
            "now_s": now_s,
            "max_delay_s": MAX_ARRIVAL_DELAY_S,
        }
        return [
            TrafficRate(
                row["agent"], row["last_s"], np.array(row["minutes_s"]), np.array(row["begun"])
            )
            for row in query(self._warehouse, "rate", ["runs"], **times)
        ]


def query(
    warehouse: Warehouse, name: str, tables: Collection[str], **parameters: object
) -> list[Row]:
    """Return the rows of one of this package's SQL files, read from the current `tables`."""

    def read(connection: Connection) -> list[Row]:
        if _CORRECTED_RUNS in _SQL.text(name):
            execute(connection, _CORRECTED_RUNS)
        return _SQL.rows(connection, name, **parameters)

    return with_tables(warehouse, tables, read)


def _version_baseline(row: Row) -> VersionBaseline:
    marks = dict(zip(row["marks"], row["counts"], strict=True))
    return VersionBaseline(row["version"], row["conversations"], row["first_s"], marks)


def _live_run(row: Row, before: LiveRun | None, now_s: float) -> LiveRun:
    """Return the run in `row`.

    The tables do not say when an unfinished run was last active, but a new step shows that it was.
    """
    active_s = row["active_s"]
    if (
        before
        and not row["complete"]
        and row["received_s"] - row["started_s"] < MAX_ARRIVAL_DELAY_S
    ):
        active_s = now_s if row["steps"] > before.steps else max(active_s, before.active_s)
    return LiveRun(
        row["run_id"],
        row["conversation"],
        row["started_s"],
        active_s,
        row["duration_s"],
        row["steps"],
        row["complete"],
        [LiveFinding(**finding) for finding in row["findings"] or ()],
        row["version"],
        row["marks"],
        row["reply_length"],
        row["has_ended"],
        row["is_live"],
    )
