"""Read drift: find each agent's conversations in the store, and decide on them."""

import difflib
import math
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial
from itertools import groupby
from typing import get_args

import numpy as np

from shadowloop.analytics.drift import looks, wording
from shadowloop.analytics.drift.comparison import compare
from shadowloop.analytics.drift.decision import decide, ranked
from shadowloop.analytics.drift.kept import Kept, Stamp
from shadowloop.analytics.drift.loading import TABLES, load_sample, sample_of_runs
from shadowloop.analytics.drift.looks import ALPHA, DAY_S, Look, Timeline
from shadowloop.analytics.drift.samples import Series
from shadowloop.analytics.drift.shifts import Drift, Shift
from shadowloop.analytics.notes import no_such_agent
from shadowloop.analytics.queries import ANALYSING, Connection, Queries, Row, execute, with_tables
from shadowloop.assembly.assembler import catch_up
from shadowloop.assembly.derived import Derived, Progress
from shadowloop.records.config import Agent
from shadowloop.records.drift_settings import DriftSettings, Metric

_SQL = Queries("shadowloop.analytics.drift")
_FEW_RUNS = 50_000  # up to which all are in reach, so that thin traffic finds a baseline
_ALWAYS_KNOWN = ("tools", "errors")  # with no shift, they are zero on both sides
_KEPT = Kept()


def read_drift(
    derived: Derived,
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

    catch_up(derived)
    progress = derived.progress()  # from before the reading, which may then only be newer

    def read(connection: Connection) -> list[Drift]:
        now_s = now.timestamp() if now else time.time()  # catching up may have taken long
        execute(connection, "runs_by_server_clock")
        known = _SQL.table(connection, "versions", now_s=now_s).to_pylist()
        agents = {name: list(rows) for name, rows in groupby(known, lambda row: row["agent"])}
        if agent is not None and agent not in agents:
            described = wording.baseline(derived.config.agent(agent).drift)
            reason = no_such_agent(agent, known).replace("has no runs", "has no live runs", 1)
            return [Drift(agent, described, reason)]
        drifts = []
        for name in agents if agent is None else [agent]:
            settings = _settings(connection, derived, name, baseline, version)
            afresh = partial(_read, connection, agents[name], settings, version, now_s)
            stamp = _stamp(progress, agents[name], derived.config.agent(name), now_s)
            drifts.append(_KEPT.get(derived, name, stamp, afresh) if is_routine else afresh())
        return drifts

    return with_tables(derived, (*TABLES, "agents"), read, ANALYSING)


def compare_runs(
    derived: Derived, baseline: Collection[str], other: Collection[str], settings: DriftSettings
) -> tuple[Shift, ...]:
    """One comparison of any two sets of run ids, by conversation. Empty if either has too few."""
    sample, before, after = sample_of_runs(derived, baseline, other)
    return ranked(compare(sample, before, after, settings, ALPHA).shifts().items())


def _settings(
    connection: Connection, derived: Derived, agent: str, baseline: str | None, version: str | None
) -> DriftSettings:
    settings = derived.config.agent(agent).drift
    if baseline is None and version is not None and not settings.is_pinned:
        baseline = _SQL.rows(connection, "reference", agent=agent, version=version)[0]["reference"]
    pinned = {"baseline_version": baseline, "baseline_since": None, "baseline_until": None}
    return settings if baseline is None else settings.model_copy(update=pinned)


def _stamp(progress: Progress, versions: Sequence[Row], agent: Agent, now_s: float) -> Stamp:
    settings, shadows = agent.drift, progress.rows if agent.candidates else None
    settled_s = max(row["last_open_s"] for row in versions) + settings.settle_after_s
    return Stamp(
        schedule=(progress.epoch, looks.windows(settings)[0].last_end_s(now_s)),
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
        due = looks.single_look(timeline, settings, version)
    else:
        due = looks.looks_by_clock(timeline, settings, now_s, is_stale)
        due = due or looks.looks_by_order(timeline, settings)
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
        if metric not in measured and not Series(metric).matches(settings.ignore)
    ]
    return replace(drift, shifts=shifts, unmeasured=tuple(unmeasured))


def _timeline(
    connection: Connection,
    versions: Sequence[Row],
    settings: DriftSettings,
    version: str | None,
    now_s: float,
) -> tuple[np.ndarray, Timeline]:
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
    return units, Timeline(at_s, units.astype(np.float64), baseline, recent, has_times, released)


def _among(look: Look, rows: np.ndarray) -> Look:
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


def _too_few(timeline: Timeline, settings: DriftSettings) -> str:
    has = f"there are {len(timeline.at_s):,} in all"
    if settings.is_pinned:
        others = int((timeline.may_be_recent & ~timeline.may_be_baseline).sum())
        has = f"the baseline has {len(timeline.baseline):,}, and there are {others:,} to compare"
    return (
        f"each side needs {settings.min_conversations} settled conversations, and {has} "
        f"(one with an id settles {wording.length(settings.settle_after_s)} after its last run)"
    )
