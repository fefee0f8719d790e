"""An agent's stored cases:

their traits, a representative choice, and a suite's distance from them.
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
_TRIALS_READ = 8  # of one case


@dataclass(frozen=True, slots=True)
class StoredTrial:
    """`failed` is by its label, or else by a run that was stopped. `broken` names its findings."""

    case_id: str
    trial_id: str
    source: str
    version: str | None
    run_ids: Sequence[str]
    trace_ids: Sequence[str]
    success: bool | None
    failed: bool
    is_wanted: bool
    has_steps: bool
    broken: Sequence[str]


@dataclass(frozen=True, slots=True)
class StoredCase:
    """A case that could be drawn. `trials` has the best first."""

    case_id: str
    traits: Sequence[str]
    trials: Sequence[StoredTrial]


@dataclass(frozen=True, slots=True)
class TraitShares:
    """Some cases, and how many of them have each trait."""

    cases: int
    traits: Mapping[str, int]

    def share(self, trait: str) -> float:
        return self.traits.get(trait, 0) / self.cases if self.cases else 0.0


@dataclass(frozen=True)
class StoredTraffic:
    """`drawn` are the suite's cases, and `new` those that have come since. `pool` is by lot."""

    whole: TraitShares
    drawn: TraitShares
    new: TraitShares
    pool: Sequence[StoredCase]
    drawn_runs: Sequence[str]
    new_runs: Sequence[str]
    unfinished: int
    until: datetime


def read_traffic(
    warehouse: Warehouse, manifest: Manifest, drawn_runs: Collection[str], most: int
) -> StoredTraffic:
    """`most` bounds the pool, which for a suite that was drawn before has only new cases."""
    agent, until = manifest.agent, manifest.drawn_until

    def read(connection: Connection) -> StoredTraffic:
        def query(name: str, **parameters: object) -> list[Row]:
            text = sql_text(name, "shadowloop.server.replay.suite")
            return fetch_rows(connection.execute(text, parameters))

        query("members", agent=agent)
        query("trials", version=manifest.version, since=manifest.since)
        query("ranked", agent=agent)
        query("cases", seed=str(manifest.seed), until=until, drawn=list(drawn_runs))
        [counts], traits = query("counts"), query("traits")
        if counts["until_us"] is None:
            raise InputError(no_such_agent(agent, query("agents")))
        if not counts["cases"]:
            raise InputError(_why_none(manifest, counts["versions"] or ()))

        pool = query("pool", only_new=until is not None, most=most)
        trials: dict[str, list[StoredTrial]] = {row["case_id"]: [] for row in pool}
        for row in query("trials_of", cases=list(trials), most=_TRIALS_READ):
            trials[row["case_id"]].append(StoredTrial(**row))
        sides = query("sides", most=MAX_CONVERSATIONS)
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
                for row in sorted(pool, key=lambda row: row["lot"])
            ],
            drawn_runs=[row["run_id"] for row in sides if row["is_drawn"]],
            new_runs=[row["run_id"] for row in sides if not row["is_drawn"]],
            unfinished=counts["unfinished"],
            until=datetime.fromtimestamp(0, UTC) + timedelta(microseconds=counts["until_us"]),
        )

    return with_tables(warehouse, _TABLES, read)


def _why_none(manifest: Manifest, versions: Sequence[str]) -> str:
    reason = f'agent "{manifest.agent}" has no finished conversation'
    if manifest.version is not None and manifest.version not in versions:
        known = ", ".join(versions[:20]) or "none"
        return f'{reason} of version "{manifest.version}"; its versions are: {known}'
    return f"{reason} since {manifest.since:%Y-%m-%d %H:%M %Z}" if manifest.since else reason


_MAX_TRAITS = 300  # the commonest


def split_of(case_id: str, manifest: Manifest) -> Split:
    """By the seed and the case alone, so no later drawing moves a case out of the holdout."""
    lot = int(derive_id(str(manifest.seed), "holdout", case_id)[:13], 16) / 16**13
    return "holdout" if lot < manifest.holdout else "main"


class TraitSampler:
    """Offers the pool's cases, each at most once. Ties go to the earlier one."""

    def __init__(
        self, pool: Sequence[StoredCase], traffic: TraitShares, covered: Iterable[str]
    ) -> None:
        self._pool = pool
        traits = list(traffic.traits)[:_MAX_TRAITS]
        self._columns = {trait: column for column, trait in enumerate(traits)}
        self._has = np.array([self._row(each.traits) for each in pool], np.float64)
        self._shares = np.array([traffic.share(trait) for trait in traits])
        self._covered = np.array(self._row(covered), np.bool_)
        self._is_open = np.ones(len(pool), np.bool_)

    def offer(self, wanted: int, kept: Sequence[StoredCase]) -> list[StoredCase]:
        """The next ones, to go with those `kept`. Up to half are there for a trait that lacks."""
        counts = np.zeros(len(self._shares)) + sum(np.array(self._row(p.traits)) for p in kept)
        offered: list[StoredCase] = []
        while len(offered) < wanted and self._is_open.any():
            owed = self._shares * (len(kept) + len(offered) + 1) - counts
            # How much nearer each case brings the counts to the shares, in squared distance.
            gain = (self._has @ (2 * owed - 1)).round(6)
            lacking = self._has @ ((counts == 0) & ~self._covered) * self._is_open
            covers = lacking.any() and 2 * len(offered) < wanted
            fitting = lacking == lacking.max() if covers else self._is_open
            place = int(np.where(fitting, gain, -np.inf).argmax())
            self._is_open[place] = False
            counts += self._has[place]
            offered.append(self._pool[place])
        return offered

    def _row(self, traits: Iterable[str]) -> list[bool]:
        present = set(traits)
        return [trait in present for trait in self._columns]


@dataclass(frozen=True)
class Gap:
    """The shares of cases with a trait."""

    trait: str
    suite: float
    traffic: float


@dataclass(frozen=True)
class Staleness:
    """`distance` is 0 for the same mix of traits, and 1 where none is shared.

    `gaps` has the widest first. `shifts` are those beyond chance, or None with too few to test.
    """

    distance: float
    gaps: Sequence[Gap]
    shifts: Sequence[Shift] | None


def measure(
    warehouse: Warehouse, traffic: StoredTraffic, settings: DriftSettings
) -> Staleness | None:
    """None without new cases, or where the store has none of the suite's."""
    suite, new = traffic.drawn, traffic.new
    if not suite.cases or not new.cases:
        return None
    gaps = [Gap(each, suite.share(each), new.share(each)) for each in {*suite.traits, *new.traits}]
    gaps.sort(key=lambda gap: (-abs(gap.suite - gap.traffic), gap.trait))
    apart = sum(abs(gap.suite - gap.traffic) for gap in gaps)
    shifts = compare_runs(warehouse, traffic.drawn_runs, traffic.new_runs, settings)
    return Staleness(
        distance=apart / sum(gap.suite + gap.traffic for gap in gaps),
        gaps=[gap for gap in gaps if gap.suite != gap.traffic],
        shifts=[shift for shift in shifts if shift.drifted] if shifts else None,
    )
