"""Live traffic as the quick rules see it: each agent's newest runs, and what is usual for it."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shadowloop.alerts.rules.queries import query
from shadowloop.analytics.paced import Allowance
from shadowloop.analytics.queries import Row
from shadowloop.assembly.assembler import catch_up
from shadowloop.assembly.derived import Derived
from shadowloop.records.rule_names import RULES, WARNING_RULES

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


class Found(NamedTuple):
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
    findings: Sequence[Found] = ()


class UsualFinding(NamedTuple):
    rule: str
    is_assertion: bool
    conversations: int
    first_s: float


@dataclass(frozen=True)
class Usual:
    """The week up to `until_s`."""

    until_s: float = 0.0
    conversations: int = 0
    first_s: float | None = None
    p95_s: float | None = None
    findings: Sequence[UsualFinding] = ()


@dataclass(frozen=True)
class Traffic:
    """`runs` are newest first."""

    agent: str
    runs: Sequence[LiveRun]
    usual: Usual = Usual()
    last_look_s: float = math.inf

    def news_since_s(self, now_s: float, window_s: float) -> float:
        """Return the start of the window, or of the time since the last look if that is longer.

        What happened while looks were held up, as by a rebuild, must still raise its alert.
        """
        return min(now_s - window_s, self.last_look_s)


class TrafficReader:
    """Reads the store only when it has changed. One thread uses it."""

    def __init__(self, derived: Derived) -> None:
        self._derived = derived
        self._runs: Mapping[str, Sequence[LiveRun]] = {}
        self._runs_progress: object = None
        self._usual: Mapping[str, Usual] = {}
        self._usual_progress: object = None
        self._usual_allowance = Allowance(_USUAL_COST, _USUAL_KEPT_S)
        self._read_s = self._last_look_s = math.inf

    def read(self, now_s: float) -> list[Traffic]:
        if now_s != self._read_s:  # the rules of one round share a look
            catch_up(self._derived)
            self._refresh(self._derived.progress().rows, now_s)
            self._last_look_s, self._read_s = self._read_s, now_s
        return [
            Traffic(agent, runs, self._usual.get(agent, Usual()), self._last_look_s)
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
            self._derived,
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

    def _read_usual(self, now_s: float) -> dict[str, Usual]:
        until_s = now_s - UNUSUAL_S
        rows = query(
            self._derived,
            "usual",
            ("runs", "findings"),
            since_s=now_s - WEEK_S,
            until_s=until_s,
            enough=_ENOUGH_FOR_A_TAIL,
            trip_rules=_TRIP_RULES,
        )
        return {
            row["agent"]: Usual(
                until_s,
                row["conversations"],
                row["first_s"],
                row["p95_s"],
                [UsualFinding(**found) for found in row["findings"] or ()],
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
        [Found(**found) for found in row["findings"] or ()],
    )
