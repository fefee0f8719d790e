"""Reading an agent's conversations from the store, with a cache, and deciding whether they
drifted.
"""

import difflib
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from itertools import groupby
from typing import get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shadowloop.server.analytics.cache import QueryCache
from shadowloop.server.analytics.notes import no_such_agent
from shadowloop.server.analytics.queries import (
    ANALYSING,
    Connection,
    Queries,
    Row,
    execute,
    with_tables,
)
from shadowloop.server.config.analysis import DriftSettings, Metric
from shadowloop.server.config.root import AgentConfig
from shadowloop.server.drift import schedule, wording
from shadowloop.server.drift.comparison import SampleComparison, compare
from shadowloop.server.drift.samples import AMOUNTS, Drift, MetricSeries, Rows, Sample, Shift
from shadowloop.server.drift.schedule import (
    ALPHA,
    DAY_S,
    MAX_CONVERSATIONS,
    ConversationTimeline,
    ScheduledTest,
)
from shadowloop.server.pipeline.assembler import catch_up
from shadowloop.server.pipeline.warehouse import AssemblyProgress, Warehouse

_BUSY_RUNS = 5000
_NEGLIGIBLE_GROWTH = 1.01


@dataclass(frozen=True)
class DriftCacheKey:
    schedule: Hashable  # changes with each look by the clock, and when the tables are rebuilt
    runs: int
    detail: Hashable  # changes with any run, and with time while a conversation may settle

    def stands_for(self, later: "DriftCacheKey") -> bool:
        """A busy agent's newest runs can wait for its next look."""
        is_busy = _BUSY_RUNS < self.runs <= later.runs < self.runs * _NEGLIGIBLE_GROWTH
        return self == later or (is_busy and self.schedule == later.schedule)


_SQL = Queries("shadowloop.server.drift")
TABLES = ("runs", "steps", "tool_calls", "comparisons", "shadow_steps")


def load_sample(connection: Connection, units: NDArray[np.uint64]) -> Sample:
    """A row for each of these units of the table `members`, in the order given."""
    connection.register("wanted", pa.table({"unit": units, "place": np.arange(len(units))}))
    _SQL.execute(connection, "chosen")
    amounts, marks = _SQL.table(connection, "amounts"), _SQL.table(connection, "marks")
    places = marks["places"].combine_chunks()
    return Sample.of(
        amounts=np.column_stack([amounts[name].to_numpy() for name in AMOUNTS]),
        series=[MetricSeries(**row) for row in marks.drop_columns("places").to_pylist()],
        rows=pc.list_flatten(places).to_numpy(),
        marks=pc.list_parent_indices(places).to_numpy(),
    )


def sample_of_runs(
    warehouse: Warehouse, some: Collection[str], others: Collection[str]
) -> tuple[Sample, Rows, Rows]:
    """The conversations of two sets of run ids, and the rows of each. Large sets are thinned."""
    sides = np.repeat([0, 1], [len(some), len(others)])
    given = pa.table({"run_id": pa.array([*some, *others], pa.string()), "side": sides})

    def read(connection: Connection) -> tuple[Sample, Rows, Rows]:
        connection.register("given", given)
        found = _SQL.table(connection, "given")
        units, side = found["unit"].to_numpy(), found["side"].to_numpy()
        first, second = units[side == 0][:MAX_CONVERSATIONS], units[side == 1][:MAX_CONVERSATIONS]
        sample = load_sample(connection, np.concatenate([first, second]))
        return sample, np.arange(len(first)), len(first) + np.arange(len(second))

    return with_tables(warehouse, TABLES, read)


_SHOWN = 8  # of each metric's shifts that did not drift
_NO_EFFECT = {"min_change": 0, "min_latency_change": 0, "min_share_change": 0}
_STILL_THERE, _WENT_BACK = 1.0, 5.0  # evidence


def decide(
    sample: Sample, looks: Sequence[ScheduledTest], settings: DriftSettings
) -> tuple[Shift, ...]:
    """`looks` has the shortest window first. A series is shown in the window where it moved most
    surely, and else in the longest."""
    compared = [compare(sample, each.baseline, each.recent, settings, each.alpha) for each in looks]
    chosen: dict[MetricSeries, Shift] = {}
    for place, (look, comparison) in enumerate(zip(looks, compared, strict=True)):
        returns = _Returns(comparison, compared[:place])
        for series, shift in comparison.shifts().items():
            earlier = chosen.get(series)
            if earlier and earlier.drifted and earlier.strength >= shift.strength:
                continue
            if not shift.drifted or _stands(series, shift, comparison, returns):
                chosen[series] = replace(
                    shift, baseline=look.baseline_period, recent=look.recent_period
                )
    return ranked(chosen.items())


def _stands(
    series: MetricSeries, shift: Shift, comparison: SampleComparison, returns: "_Returns"
) -> bool:
    """An incident that has passed into a trailing baseline must not make normal traffic drift."""
    is_echo = not (
        comparison.settings.is_pinned or comparison.is_against_most(series, shift.direction)
    )
    return not is_echo and not returns.has_returned(series, shift)


def ranked(shifts: Iterable[tuple[MetricSeries, Shift]]) -> tuple[Shift, ...]:
    """Drifted ones first, and each tool once."""
    kept: dict[MetricSeries, Shift] = {}
    shown = Counter[str]()
    for series, shift in sorted(shifts, key=lambda each: _rank(*each)):
        key = series._replace(value=None) if series.metric == "tools" else series
        if key not in kept and (shift.drifted or shown[shift.metric] < _SHOWN):
            kept[key] = shift
            shown[shift.metric] += not shift.drifted
    return tuple(kept.values())


def _rank(series: MetricSeries, shift: Shift) -> tuple[bool, float, int]:
    times_called = int(series.value or 0) if series.metric == "tools" else 0
    return not shift.drifted, -shift.strength, times_called


class _Returns:
    """A long window remembers a change that is over. A shorter one can show that it is."""

    def __init__(self, longer: SampleComparison, shorter: Sequence[SampleComparison]) -> None:
        plain = longer.settings.model_copy(update=_NO_EFFECT)
        self._pairs = [
            (each, compare(each.sample, each.recent, longer.recent, plain, each.alpha))
            for each in (shorter if longer.has_drift else ())
        ]

    def has_returned(self, series: MetricSeries, shift: Shift) -> bool:
        return any(
            against_baseline.evidence_for(series, shift.direction) < _STILL_THERE
            and against_longer.evidence_for(series, shift.direction) > _WENT_BACK
            for against_baseline, against_longer in self._pairs
        )


_FEW_RUNS = 50_000  # up to which all are in reach, so that thin traffic finds a baseline
_ALWAYS_KNOWN = ("tools", "errors")  # with no shift, they are zero on both sides
_CACHE: "QueryCache[tuple[DriftCacheKey, Drift]]" = QueryCache(max_entries=10_000)


def read_drift(
    warehouse: Warehouse,
    agent: str | None = None,
    now: datetime | None = None,
    *,
    baseline: str | None = None,
    version: str | None = None,
) -> list[Drift]:
    """One for each agent with live runs. What cannot be judged has a `reason`, and is no error.

    `baseline` pins a version in place of the configured baseline. `version` compares all of that
    version with it, in place of the recent traffic; the baseline then defaults to the reference.
    """
    is_routine = baseline is None and version is None

    catch_up(warehouse)
    progress = warehouse.progress()  # from before the reading, which may then only be newer

    def read(connection: Connection) -> list[Drift]:
        now_s = now.timestamp() if now else time.time()  # catching up may have taken long
        execute(connection, "runs_by_server_clock")
        known = _SQL.table(connection, "versions", now_s=now_s).to_pylist()
        agents = {name: list(rows) for name, rows in groupby(known, lambda row: row["agent"])}
        if agent is not None and agent not in agents:
            described = wording.baseline(warehouse.config.agent(agent).drift)
            reason = no_such_agent(agent, known).replace("has no runs", "has no live runs", 1)
            return [Drift(agent, described, reason)]
        drifts = []
        for name in agents if agent is None else [agent]:
            settings = _settings(connection, warehouse, name, baseline, version)
            afresh = partial(_read, connection, agents[name], settings, version, now_s)
            stamp = _stamp(progress, agents[name], warehouse.config.agent(name), now_s)
            drifts.append(_cached(warehouse, name, stamp, afresh) if is_routine else afresh())
        return drifts

    return with_tables(warehouse, (*TABLES, "agents"), read, ANALYSING)


def compare_runs(
    warehouse: Warehouse, baseline: Collection[str], other: Collection[str], settings: DriftSettings
) -> tuple[Shift, ...]:
    """One comparison of any two sets of run ids, by conversation. Empty if either has too few."""
    sample, before, after = sample_of_runs(warehouse, baseline, other)
    return ranked(compare(sample, before, after, settings, ALPHA).shifts().items())


def _settings(
    connection: Connection,
    warehouse: Warehouse,
    agent: str,
    baseline: str | None,
    version: str | None,
) -> DriftSettings:
    settings = warehouse.config.agent(agent).drift
    if baseline is None and version is not None and not settings.is_pinned:
        baseline = _SQL.rows(connection, "reference", agent=agent, version=version)[0]["reference"]
    pinned = {"baseline_version": baseline, "baseline_since": None, "baseline_until": None}
    return settings if baseline is None else settings.model_copy(update=pinned)


def _cached(
    warehouse: Warehouse, agent: str, key: DriftCacheKey, read: Callable[[], Drift]
) -> Drift:
    _, drift = _CACHE.get(
        warehouse, agent, lambda: (key, read()), lambda last: last[0].stands_for(key)
    )
    return drift


def _stamp(
    progress: AssemblyProgress, versions: Sequence[Row], agent: AgentConfig, now_s: float
) -> DriftCacheKey:
    settings, shadows = agent.drift, progress.rows if agent.candidates else None
    settled_s = max(row["last_open_s"] for row in versions) + settings.settle_after_s
    return DriftCacheKey(
        schedule=(progress.epoch, schedule.windows(settings)[0].last_end_s(now_s)),
        runs=sum(row["runs"] for row in versions),
        detail=(max(row["revision"] for row in versions), min(now_s, settled_s), shadows),
    )


def _read(
    connection: Connection,
    versions: Sequence[Row],
    settings: DriftSettings,
    version: str | None,
    now_s: float,
) -> Drift:
    idle_s = now_s - max(row["last_s"] for row in versions)
    is_stale = idle_s > settings.window_hours * 3600 + settings.settle_after_s
    names = tuple(row["version"] for row in sorted(versions, key=lambda row: -row["last_s"]))
    drift = Drift(
        versions[0]["agent"], wording.baseline(settings), is_stale=is_stale, versions=names
    )
    if reason := _wrong_version(names, settings.baseline_version, version):
        return replace(drift, reason=reason)

    units, timeline = _timeline(connection, versions, settings, version, now_s)
    if version is not None:
        due = schedule.single_look(timeline, settings, version)
    else:
        due = schedule.looks_by_clock(timeline, settings, now_s, is_stale)
        due = due or schedule.looks_by_order(timeline, settings)
    if not due:
        return replace(drift, reason=_too_few(timeline, settings))

    rows = np.unique(
        np.concatenate([side for look in due for side in (look.baseline, look.recent)])
    )
    sample = load_sample(connection, units[rows])
    shifts = decide(sample, [_among(look, rows) for look in due], settings)
    measured = {*_ALWAYS_KNOWN, *(shift.metric for shift in shifts)}
    unmeasured = [
        metric
        for metric in get_args(Metric)
        if metric not in measured and not MetricSeries(metric).matches(settings.ignore)
    ]
    return replace(drift, shifts=shifts, unmeasured=tuple(unmeasured))


def _timeline(
    connection: Connection,
    versions: Sequence[Row],
    settings: DriftSettings,
    version: str | None,
    now_s: float,
) -> tuple[np.ndarray, ConversationTimeline]:
    runs = sum(row["runs"] for row in versions)
    window_s = settings.window_hours * 3600
    reach_s = settings.trailing_days * DAY_S + 1.5 * window_s if runs > _FEW_RUNS else math.inf
    last_s = {row["version"]: row["last_s"] for row in versions}
    newest_s = last_s.get(version) or max(last_s.values())
    since, until = settings.baseline_since, settings.baseline_until
    until_s = until.timestamp() if until else last_s.get(settings.baseline_version, -math.inf)
    since_s = since.timestamp() if since else until_s - reach_s
    _SQL.execute(
        connection,
        "members",
        agent=versions[0]["agent"],
        now_s=now_s,
        since_s=newest_s - reach_s,
        pinned_since_s=since_s - window_s,  # so that the first conversations are whole
        pinned_until_s=until_s + window_s,
        settle_after_s=settings.settle_after_s,
    )
    named = {"baseline_version": settings.baseline_version, "version": version}
    found = _SQL.table(connection, "timeline", now_s=now_s, **named)
    units, at_s, is_pinned, is_version, is_newest = (column.to_numpy() for column in found.columns)

    everyone = np.ones(len(units), np.bool_)
    baseline = everyone if settings.baseline_version is None else is_pinned
    recent = everyone
    if until:
        baseline, recent = baseline & (since_s <= at_s) & (at_s <= until_s), at_s > until_s
    elif settings.is_pinned and (~baseline & (at_s > newest_s - window_s)).sum() >= (
        settings.min_conversations
    ):
        recent = ~baseline  # until other versions have traffic, it is compared with its own past
    has_times = 2 * sum(row["timed_runs"] for row in versions) > runs
    recent = recent if version is None else is_version
    released = int(np.flatnonzero(~is_newest).max(initial=-1)) + 1
    return units, ConversationTimeline(
        at_s, units.astype(np.float64), baseline, recent, has_times, released
    )


def _among(look: ScheduledTest, rows: np.ndarray) -> ScheduledTest:
    """The look with places among `rows`, which are all that the sample has."""
    return replace(
        look, baseline=rows.searchsorted(look.baseline), recent=rows.searchsorted(look.recent)
    )


def _wrong_version(names: Sequence[str], baseline: str | None, other: str | None) -> str | None:
    for name in (baseline, other):
        if name is not None and name not in names:
            near = difflib.get_close_matches(name, names, n=1)
            advice = f'did you mean "{near[0]}"?' if near else f"it has {', '.join(names[:20])}"
            return f'the agent has no live runs of version "{name}"; {advice}'
    is_same = other is not None and other == baseline
    return f'"{other}" is the baseline itself; name another version' if is_same else None


def _too_few(timeline: ConversationTimeline, settings: DriftSettings) -> str:
    has = f"there are {len(timeline.at_s):,} in all"
    if settings.is_pinned:
        others = int((timeline.may_be_recent & ~timeline.may_be_baseline).sum())
        has = f"the baseline has {len(timeline.baseline):,}, and there are {others:,} to compare"
    return (
        f"each side needs {settings.min_conversations} settled conversations, and {has} "
        f"(one with an id settles {wording.length(settings.settle_after_s)} after its last run)"
    )
