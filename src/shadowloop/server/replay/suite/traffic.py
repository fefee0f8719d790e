"""An agent's stored cases, the sampling of a representative set, and a suite's drift from them.

A trait is a property of a case, such as its length, its outcome or a tool that it calls.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import numpy as np

from shadowloop.records.base import derive_id
from shadowloop.records.errors import InputError
from shadowloop.server.analytics.notes import no_such_agent
from shadowloop.server.analytics.queries import Connection, Row, fetch_rows, sql_text, with_tables
from shadowloop.server.config.analysis import DriftSettings
from shadowloop.server.drift.query import compare_runs
from shadowloop.server.drift.samples import Shift
from shadowloop.server.drift.schedule import MAX_CONVERSATIONS
from shadowloop.server.facts.suites import Manifest, Split
from shadowloop.server.pipeline.warehouse import Warehouse

_TABLES = ("runs", "trial_runs", "conversations", "steps", "tool_calls", "findings", "agents")
# At most this many trials of a case are read.
_MAX_TRIALS_PER_CASE = 8

# Only the most common traits guide the sampling.
_MAX_TRAITS = 300


@dataclass(frozen=True, slots=True)
class StoredTrial:
    """One recorded trial of a case."""

    case_id: str
    trial_id: str
    source: str
    version: str | None
    run_ids: Sequence[str]
    trace_ids: Sequence[str]
    success: bool | None
    failed: bool
    """Whether it is labelled as a failure or, without a label, has a run that was stopped."""
    is_wanted: bool
    """Whether it is complete and passes the suite's filters, so that it can become the case."""

    broken: Sequence[str]
    """The rules for which it has a finding."""


@dataclass(frozen=True, slots=True)
class StoredCase:
    """A case that could be drawn, with its trials in order from best to worst."""

    case_id: str
    traits: Sequence[str]
    trials: Sequence[StoredTrial]


@dataclass(frozen=True, slots=True)
class TraitShares:
    """A number of cases, and how many of them have each trait."""

    cases: int
    traits: Mapping[str, int]

    def share(self, trait: str) -> float:
        """Return the share of the cases that have a trait."""
        return self.traits.get(trait, 0) / self.cases if self.cases else 0.0


@dataclass(frozen=True)
class StoredTraffic:
    """An agent's stored cases, as they relate to one suite."""

    whole: TraitShares
    """All the cases."""
    drawn: TraitShares
    """The cases that are in the suite."""
    new: TraitShares
    """The cases that have arrived since the suite was drawn."""
    pool: Sequence[StoredCase]
    """The cases to choose from, in a seeded random order."""
    drawn_runs: Sequence[str]
    new_runs: Sequence[str]
    unfinished: int
    """The number of trials that are not complete."""
    until: datetime
    """When the newest run was received."""


@dataclass(frozen=True)
class TraitGap:
    """The share of cases with a trait, in the suite and in the new traffic."""

    trait: str
    suite: float
    traffic: float


@dataclass(frozen=True)
class Staleness:
    """How far a suite has drifted from the traffic since it was drawn."""

    distance: float
    """0 for the same mix of traits, and 1 if no trait is shared."""
    gaps: Sequence[TraitGap]
    """The traits whose shares differ, the widest gap first."""
    shifts: Sequence[Shift] | None
    """The shifts that are beyond chance, or None if there are too few runs to test."""


def read_traffic(
    warehouse: Warehouse, manifest: Manifest, drawn_runs: Collection[str], pool_size: int
) -> StoredTraffic:
    """Return an agent's stored cases.

    For a suite that was drawn before, the pool has only new ones. An `InputError` is raised if the
    agent has no finished conversation.
    """
    agent, until = manifest.agent, manifest.drawn_until

    def read(connection: Connection) -> StoredTraffic:
        def query(name: str, **parameters: object) -> list[Row]:
            text = sql_text(name, "shadowloop.server.replay.suite")
            return fetch_rows(connection.execute(text, parameters))

        query("member_runs", agent=agent)
        query("trials", version=manifest.version, since=manifest.since)
        query("ranked_trials", agent=agent)
        query("cases", seed=str(manifest.seed), until=until, drawn=list(drawn_runs))
        [counts], traits = query("counts"), query("traits")
        if counts["until_us"] is None:
            raise InputError(no_such_agent(agent, query("agents")))
        if not counts["cases"]:
            raise InputError(_why_no_cases(manifest, counts["versions"] or ()))

        pool = query("pool", only_new=until is not None, max_cases=pool_size)
        trials: dict[str, list[StoredTrial]] = {row["case_id"]: [] for row in pool}
        for row in query("best_trials", cases=list(trials), max_trials=_MAX_TRIALS_PER_CASE):
            trials[row["case_id"]].append(StoredTrial(**row))
        drift_runs = query("drift_runs", max_cases=MAX_CONVERSATIONS)
        whole, drawn, new = (
            TraitShares(counts[side], {row["trait"]: row[side] for row in traits if row[side]})
            for side in ("cases", "drawn", "new")
        )
        return StoredTraffic(
            whole,
            drawn,
            new,
            pool=[
                StoredCase(row["case_id"], row["traits"], trials[row["case_id"]])
                for row in sorted(pool, key=lambda row: row["random_key"])
            ],
            drawn_runs=[row["run_id"] for row in drift_runs if row["is_drawn"]],
            new_runs=[row["run_id"] for row in drift_runs if not row["is_drawn"]],
            unfinished=counts["unfinished"],
            until=datetime.fromtimestamp(0, UTC) + timedelta(microseconds=counts["until_us"]),
        )

    return with_tables(warehouse, _TABLES, read)


def split_of(case_id: str, manifest: Manifest) -> Split:
    """Return a case's split.

    It depends only on the seed and the case, so a refresh never changes it.
    """
    draw = int(derive_id(str(manifest.seed), "holdout", case_id)[:13], 16) / 16**13
    return "holdout" if draw < manifest.holdout else "main"


class TraitSampler:
    """Picks cases greedily, so that their traits have the same shares as in the traffic.

    Each case is offered at most once, and ties go to the earlier one. `covered` has the traits that
    need no example of their own.
    """

    def __init__(
        self, pool: Sequence[StoredCase], traffic: TraitShares, covered: Iterable[str]
    ) -> None:
        self._pool = pool
        traits = list(traffic.traits)[:_MAX_TRAITS]
        self._columns = {trait: column for column, trait in enumerate(traits)}
        self._trait_matrix = np.array([self._row(case.traits) for case in pool], np.float64)
        self._shares = np.array([traffic.share(trait) for trait in traits])
        self._covered = np.array(self._row(covered), np.bool_)
        self._is_available = np.ones(len(pool), np.bool_)

    def offer(self, wanted: int, kept: Sequence[StoredCase]) -> list[StoredCase]:
        """Return up to `wanted` cases to add to those `kept`.

        Up to half are picked for a missing trait.
        """
        counts = np.zeros(len(self._shares)) + sum(
            np.array(self._row(case.traits)) for case in kept
        )
        offered: list[StoredCase] = []
        while len(offered) < wanted and self._is_available.any():
            deficit = self._shares * (len(kept) + len(offered) + 1) - counts
            # How much nearer each case brings the counts to the shares, in squared distance.
            gain = (self._trait_matrix @ (2 * deficit - 1)).round(6)
            lacking = self._trait_matrix @ ((counts == 0) & ~self._covered) * self._is_available
            covers = lacking.any() and 2 * len(offered) < wanted
            fitting = lacking == lacking.max() if covers else self._is_available
            index = int(np.where(fitting, gain, -np.inf).argmax())
            self._is_available[index] = False
            counts += self._trait_matrix[index]
            offered.append(self._pool[index])
        return offered

    def _row(self, traits: Iterable[str]) -> list[bool]:
        present = set(traits)
        return [trait in present for trait in self._columns]


def measure_staleness(
    warehouse: Warehouse, traffic: StoredTraffic, settings: DriftSettings
) -> Staleness | None:
    """Return a suite's staleness, or None if the store has no new cases or none of the suite's."""
    suite, new = traffic.drawn, traffic.new
    if not suite.cases or not new.cases:
        return None
    gaps = [
        TraitGap(trait, suite.share(trait), new.share(trait))
        for trait in {*suite.traits, *new.traits}
    ]
    gaps.sort(key=lambda gap: (-abs(gap.suite - gap.traffic), gap.trait))
    total_gap = sum(abs(gap.suite - gap.traffic) for gap in gaps)
    shifts = compare_runs(warehouse, traffic.drawn_runs, traffic.new_runs, settings)
    return Staleness(
        distance=total_gap / sum(gap.suite + gap.traffic for gap in gaps),
        gaps=[gap for gap in gaps if gap.suite != gap.traffic],
        shifts=[shift for shift in shifts if shift.drifted] if shifts else None,
    )


def _why_no_cases(manifest: Manifest, versions: Sequence[str]) -> str:
    reason = f'agent "{manifest.agent}" has no finished conversation'
    if manifest.version is not None and manifest.version not in versions:
        known = ", ".join(versions[:20]) or "none"
        return f'{reason} of version "{manifest.version}"; its versions are: {known}'
    return f"{reason} since {manifest.since:%Y-%m-%d %H:%M %Z}" if manifest.since else reason
