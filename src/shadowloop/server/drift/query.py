"""The entry point of drift, which loads an agent's conversations and decides what moved."""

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
from shadowloop.server.drift.samples import AMOUNTS, Drift, MetricSeries, RowIndices, Sample, Shift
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


_SQL = Queries("shadowloop.server.drift")
TABLES = ("runs", "steps", "tool_calls", "comparisons", "shadow_steps")


_MAX_STEADY_SHIFTS = 8
"""How many of each metric's shifts that did not drift are shown."""
_HARM_ORDER = ("success", "errors", "replies", "tools")
_NO_EFFECT = {"min_change": 0, "min_latency_change": 0, "min_share_change": 0}
# A shift has ended if a shorter window has less evidence of it than the first of these, and more
# evidence than the second that it differs from the longer window.
_MAX_REMAINING_EVIDENCE, _MIN_RECOVERY_EVIDENCE = 1.0, 5.0


_MAX_RUNS_READ_WHOLE = 50_000
"""Up to this many runs, all history is read, so that light traffic finds a baseline."""
_ALWAYS_KNOWN = ("tools", "errors", "replies")
"""If these metrics have no shift, they are zero on both sides and not unknown."""
_CACHE: "QueryCache[tuple[DriftCacheKey, Drift]]" = QueryCache(max_entries=10_000)


@dataclass(frozen=True)
class DriftCacheKey:
    """The state of the store and the clock that a cached result was computed for."""

    schedule: Hashable
    """Changes with each scheduled test, and when the tables are rebuilt."""
    runs: int
    detail: Hashable
    """Changes with any run, and with time while a conversation may still settle."""

    def is_valid_for(self, later: "DriftCacheKey") -> bool:
        """Return whether a result for this key also serves a later one.

        A busy agent's newest runs can wait for its next scheduled test.
        """
        is_busy = _BUSY_RUNS < self.runs <= later.runs < self.runs * _NEGLIGIBLE_GROWTH
        return self == later or (is_busy and self.schedule == later.schedule)


def read_drift(
    warehouse: Warehouse,
    agent: str | None = None,
    now: datetime | None = None,
    *,
    baseline: str | None = None,
    version: str | None = None,
) -> list[Drift]:
    """Return the drift of one agent, or of each agent that has live runs.

    An agent that cannot be judged gets a `reason`, and is not an error.

    Args:
        baseline: A version to use in place of the configured baseline.
        version: A version to compare as a whole, in place of the recent traffic. The baseline then
            defaults to the reference.
    """
    is_cacheable = baseline is None and version is None

    catch_up(warehouse)
    # Progress is taken before the query, so that a result is never older than its cache key.
    progress = warehouse.progress()

    def read(connection: Connection) -> list[Drift]:
        now_s = now.timestamp() if now else time.time()  # Catching up may have taken long.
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
            read_agent = partial(_read_agent, connection, agents[name], settings, version, now_s)
            key = _cache_key(progress, agents[name], warehouse.config.agent(name), now_s)
            drifts.append(
                _cached(warehouse, name, key, read_agent) if is_cacheable else read_agent()
            )
        return drifts

    return with_tables(warehouse, (*TABLES, "agents"), read, ANALYSING)


def compare_runs(
    warehouse: Warehouse, baseline: Collection[str], other: Collection[str], settings: DriftSettings
) -> tuple[Shift, ...]:
    """Compare any two sets of run ids by conversation. The result is empty if one is too small."""
    sample, before, after = sample_of_runs(warehouse, baseline, other)
    return ranked(compare(sample, before, after, settings, ALPHA).shifts().items())


def sample_of_runs(
    warehouse: Warehouse, first_ids: Collection[str], other_ids: Collection[str]
) -> tuple[Sample, RowIndices, RowIndices]:
    """Return the conversations of two sets of run ids, and the rows of each set.

    Large sets are subsampled.
    """
    sides = np.repeat([0, 1], [len(first_ids), len(other_ids)])
    requested = pa.table({"run_id": pa.array([*first_ids, *other_ids], pa.string()), "side": sides})

    def read(connection: Connection) -> tuple[Sample, RowIndices, RowIndices]:
        connection.register("requested_runs", requested)
        members = _SQL.table(connection, "requested_runs")
        hashes, side = members["conversation_hash"].to_numpy(), members["side"].to_numpy()
        first, second = hashes[side == 0][:MAX_CONVERSATIONS], hashes[side == 1][:MAX_CONVERSATIONS]
        sample = load_sample(connection, np.concatenate([first, second]))
        return sample, np.arange(len(first)), len(first) + np.arange(len(second))

    return with_tables(warehouse, TABLES, read)


def load_sample(connection: Connection, hashes: NDArray[np.uint64]) -> Sample:
    """Return a row for each of these conversations of the table `members`, in the order given."""
    connection.register(
        "sampled_conversations",
        pa.table({"conversation_hash": hashes, "sample_row": np.arange(len(hashes))}),
    )
    _SQL.execute(connection, "sampled_runs")
    amounts, indicators = _SQL.table(connection, "amounts"), _SQL.table(connection, "indicators")
    sample_rows = indicators["sample_rows"].combine_chunks()
    sample = Sample.of(
        amounts=np.column_stack([amounts[name].to_numpy() for name in AMOUNTS]),
        series=[MetricSeries(**row) for row in indicators.drop_columns("sample_rows").to_pylist()],
        rows=pc.list_flatten(sample_rows).to_numpy(),
        indicators=pc.list_parent_indices(sample_rows).to_numpy(),
    )
    acting = frozenset(row["tool"] for row in _SQL.rows(connection, "acting_tools"))
    return replace(sample, acting_tools=acting)


def decide(
    sample: Sample, tests: Sequence[ScheduledTest], settings: DriftSettings
) -> tuple[Shift, ...]:
    """Run the tests, and return the shifts in ranked order.

    `tests` has the shortest window first. A series is reported from the window with the strongest
    drift, or else from the longest.
    """
    compared = [
        compare(sample, scheduled.baseline, scheduled.recent, settings, scheduled.alpha)
        for scheduled in tests
    ]
    chosen: dict[MetricSeries, Shift] = {}
    windows: dict[MetricSeries, int] = {}
    for index, (test, comparison) in enumerate(zip(tests, compared, strict=True)):
        recovery = _RecoveryCheck(comparison, compared[:index])
        for series, shift in comparison.shifts().items():
            earlier = chosen.get(series)
            if earlier and earlier.drifted and earlier.strength >= shift.strength:
                continue
            if not shift.drifted or _is_current_drift(series, shift, comparison, recovery):
                chosen[series] = replace(
                    shift, baseline=test.baseline_period, recent=test.recent_period
                )
                windows[series] = index
    drifted = {series: shift for series, shift in chosen.items() if shift.drifted}
    if drifted:
        window = windows[min(drifted, key=lambda series: _rank(series, drifted[series]))]
        chosen |= _since_onset(drifted, tests[window], compared[window])
    return ranked(chosen.items())


def _since_onset(
    drifted: dict[MetricSeries, Shift], test: ScheduledTest, comparison: SampleComparison
) -> dict[MetricSeries, Shift]:
    """Return the shifts that are clearer when measured from where the gravest of them began.

    A window seldom begins where a change does, so one of its sides is a mix. The onset is chosen
    from the data, so it gives only the figures, and never decides what has drifted.
    """
    if test.periods_at is None:
        return {}
    gravest = min(drifted, key=lambda series: _rank(series, drifted[series]))
    split = comparison.split_at_onset(gravest, drifted[gravest].direction)
    if len(split.baseline) == len(comparison.baseline):
        return {}
    baseline, recent = test.periods_at(len(split.baseline))
    return {
        series: replace(shift, baseline=baseline, recent=recent)
        for series, shift in split.shifts().items()
        if series in drifted
        and shift.direction == drifted[series].direction
        and shift.strength > drifted[series].strength
    }


def ranked(shifts: Iterable[tuple[MetricSeries, Shift]]) -> tuple[Shift, ...]:
    """Return the shifts with those that drifted first, and each tool only once."""
    kept: dict[MetricSeries, Shift] = {}
    shown = Counter[str]()
    for series, shift in sorted(shifts, key=lambda item: _rank(*item)):
        key = series._replace(value=None) if series.metric == "tools" else series
        if key not in kept and (shift.drifted or shown[shift.metric] < _MAX_STEADY_SHIFTS):
            kept[key] = shift
            shown[shift.metric] += not shift.drifted
    return tuple(kept.values())


def _is_current_drift(
    series: MetricSeries, shift: Shift, comparison: SampleComparison, recovery: "_RecoveryCheck"
) -> bool:
    """Return whether a shift still holds, and is not caused by a past incident.

    An incident that has passed into a trailing baseline must not make normal traffic drift.
    """
    is_past_incident = not (
        comparison.settings.is_pinned
        or comparison.differs_from_median_part(series, shift.direction)
    )
    return not is_past_incident and not recovery.has_recovered(series, shift)


def _rank(series: MetricSeries, shift: Shift) -> tuple[bool, bool, int, float, int]:
    times_called = int(series.value or 0) if series.metric == "tools" else 0
    if not shift.drifted:
        return True, False, 0, -shift.strength, times_called
    order = _HARM_ORDER.index(series.metric) if series.metric in _HARM_ORDER else len(_HARM_ORDER)
    order += series.metric == "latency"  # Speed comes last.
    return False, not shift.is_harm, order, -shift.strength, times_called


class _RecoveryCheck:
    """A check of whether shorter windows show that a change in a long window is already over."""

    def __init__(self, longer: SampleComparison, shorter: Sequence[SampleComparison]) -> None:
        any_change = longer.settings.model_copy(update=_NO_EFFECT)
        self._pairs = [
            (
                comparison,
                compare(
                    comparison.sample,
                    comparison.recent,
                    longer.recent,
                    any_change,
                    comparison.alpha,
                ),
            )
            for comparison in (shorter if longer.has_drift else ())
        ]

    def has_recovered(self, series: MetricSeries, shift: Shift) -> bool:
        return any(
            against_baseline.evidence_for(series, shift.direction) < _MAX_REMAINING_EVIDENCE
            and against_longer.evidence_for(series, shift.direction) > _MIN_RECOVERY_EVIDENCE
            for against_baseline, against_longer in self._pairs
        )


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
        warehouse, agent, lambda: (key, read()), lambda last: last[0].is_valid_for(key)
    )
    return drift


def _cache_key(
    progress: AssemblyProgress, versions: Sequence[Row], agent: AgentConfig, now_s: float
) -> DriftCacheKey:
    settings, shadows = agent.drift, progress.rows if agent.candidates else None
    settled_s = max(row["last_open_s"] for row in versions) + settings.settle_after_s
    return DriftCacheKey(
        schedule=(progress.epoch, schedule.windows(settings)[0].last_end_s(now_s)),
        runs=sum(row["runs"] for row in versions),
        detail=(max(row["revision"] for row in versions), min(now_s, settled_s), shadows),
    )


def _read_agent(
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

    hashes, timeline = _timeline(connection, versions, settings, version, now_s)
    if version is not None:
        due = schedule.version_test(timeline, settings, version)
    else:
        due = schedule.tests_by_clock(timeline, settings, now_s, is_stale)
        due = due or schedule.tests_by_order(timeline, settings)
    if not due:
        return replace(drift, reason=_too_few(timeline, settings))

    rows = np.unique(
        np.concatenate([side for test in due for side in (test.baseline, test.recent)])
    )
    sample = load_sample(connection, hashes[rows])
    shifts = decide(sample, [_reindexed(test, rows) for test in due], settings)
    measured = {*_ALWAYS_KNOWN, *(shift.metric for shift in shifts)}
    unmeasured = [
        metric
        for metric in get_args(Metric)
        if metric not in measured and not MetricSeries(metric).matches(settings.ignore)
    ]
    period = shifts[0].recent if shifts else None
    since, until = (period.since, period.until) if period else (None, None)
    middle_s = (since.timestamp() + until.timestamp()) / 2 if since and until else math.inf
    ran = {names[0], *(row["version"] for row in versions if row["last_s"] >= middle_s)}
    recent = (version,) if version else tuple(name for name in names if name in ran)
    return replace(drift, shifts=shifts, unmeasured=tuple(unmeasured), recent_versions=recent)


def _timeline(
    connection: Connection,
    versions: Sequence[Row],
    settings: DriftSettings,
    version: str | None,
    now_s: float,
) -> tuple[np.ndarray, ConversationTimeline]:
    """Return the hashes of the settled conversations, and their timeline."""
    runs = sum(row["runs"] for row in versions)
    window_s = settings.window_hours * 3600
    range_s = (
        settings.trailing_days * DAY_S + 1.5 * window_s if runs > _MAX_RUNS_READ_WHOLE else math.inf
    )
    last_s = {row["version"]: row["last_s"] for row in versions}
    newest_s = last_s.get(version) or max(last_s.values())
    since, until = settings.baseline_since, settings.baseline_until
    until_s = until.timestamp() if until else last_s.get(settings.baseline_version, -math.inf)
    since_s = since.timestamp() if since else until_s - range_s
    _SQL.execute(
        connection,
        "members",
        agent=versions[0]["agent"],
        now_s=now_s,
        since_s=newest_s - range_s,
        pinned_since_s=since_s - window_s,  # so that the first conversations are whole
        pinned_until_s=until_s + window_s,
        settle_after_s=settings.settle_after_s,
    )
    named = {"baseline_version": settings.baseline_version, "version": version}
    table = _SQL.table(connection, "timeline", now_s=now_s, **named)
    hashes, at_s, is_pinned, is_version, is_newest = (column.to_numpy() for column in table.columns)

    all_rows = np.ones(len(hashes), np.bool_)
    baseline = all_rows if settings.baseline_version is None else is_pinned
    recent = all_rows
    if until:
        baseline, recent = baseline & (since_s <= at_s) & (at_s <= until_s), at_s > until_s
    elif settings.is_pinned and (~baseline & (at_s > newest_s - window_s)).sum() >= (
        settings.min_conversations
    ):
        # Until other versions have traffic, the pinned version is compared with its own past.
        recent = ~baseline
    has_times = 2 * sum(row["timed_runs"] for row in versions) > runs
    recent = recent if version is None else is_version
    release_row = int(np.flatnonzero(~is_newest).max(initial=-1)) + 1
    return hashes, ConversationTimeline(
        at_s, hashes.astype(np.float64), baseline, recent, has_times, release_row
    )


def _reindexed(test: ScheduledTest, rows: np.ndarray) -> ScheduledTest:
    """Return the test with its rows as positions among `rows`, the rows of the sample."""
    return replace(
        test, baseline=rows.searchsorted(test.baseline), recent=rows.searchsorted(test.recent)
    )


def _wrong_version(names: Sequence[str], baseline: str | None, other: str | None) -> str | None:
    """Return why the versions that were asked for cannot be compared, or None if they can."""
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
        other_ids = int((timeline.may_be_recent & ~timeline.may_be_baseline).sum())
        has = f"the baseline has {len(timeline.baseline):,}, and there are {other_ids:,} to compare"
    return (
        f"each side needs {settings.min_conversations} settled conversations, and {has} "
        f"(one with an id settles {wording.length(settings.settle_after_s)} after its last run)"
    )
