"""An agent's stored cases, summed up by the queries in `sql/`. No conversation is loaded here."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from shadowloop.analytics.drift.looks import MOST
from shadowloop.analytics.notes import no_such_agent
from shadowloop.analytics.queries import Connection, Row, fetch_rows, sql_text, with_tables
from shadowloop.assembly.derived import Derived
from shadowloop.records.errors import InputError
from shadowloop.records.suites import Manifest

_TABLES = ("runs", "trial_runs", "conversations", "steps", "tool_calls", "findings", "agents")
_TRIALS_READ = 8  # of one case


@dataclass(frozen=True, slots=True)
class Trial:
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
class Prospect:
    """A case that could be drawn. `trials` has the best first."""

    case_id: str
    traits: Sequence[str]
    trials: Sequence[Trial]


@dataclass(frozen=True, slots=True)
class Mix:
    """Some cases, and how many of them have each trait."""

    cases: int
    traits: Mapping[str, int]

    def share(self, trait: str) -> float:
        return self.traits.get(trait, 0) / self.cases if self.cases else 0.0


@dataclass(frozen=True)
class Traffic:
    """`drawn` are the suite's cases, and `new` those that have come since. `pool` is by lot."""

    whole: Mix
    drawn: Mix
    new: Mix
    pool: Sequence[Prospect]
    drawn_runs: Sequence[str]
    new_runs: Sequence[str]
    unfinished: int
    until: datetime


def read_traffic(
    derived: Derived, manifest: Manifest, drawn_runs: Collection[str], most: int
) -> Traffic:
    """`most` bounds the pool, which for a suite that was drawn before has only new cases."""
    agent, until = manifest.agent, manifest.drawn_until

    def read(connection: Connection) -> Traffic:
        def query(name: str, **parameters: object) -> list[Row]:
            text = sql_text(name, "shadowloop.replay.suite")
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
        trials: dict[str, list[Trial]] = {row["case_id"]: [] for row in pool}
        for row in query("trials_of", cases=list(trials), most=_TRIALS_READ):
            trials[row["case_id"]].append(Trial(**row))
        sides = query("sides", most=MOST)
        whole, drawn, new = (
            Mix(counts[side], {row["trait"]: row[side] for row in traits if row[side]})
            for side in ("cases", "drawn", "new")
        )
        return Traffic(
            whole,
            drawn,
            new,
            pool=[
                Prospect(row["case_id"], row["traits"], trials[row["case_id"]])
                for row in sorted(pool, key=lambda row: row["lot"])
            ],
            drawn_runs=[row["run_id"] for row in sides if row["is_drawn"]],
            new_runs=[row["run_id"] for row in sides if not row["is_drawn"]],
            unfinished=counts["unfinished"],
            until=datetime.fromtimestamp(0, UTC) + timedelta(microseconds=counts["until_us"]),
        )

    return with_tables(derived, _TABLES, read)


def _why_none(manifest: Manifest, versions: Sequence[str]) -> str:
    reason = f'agent "{manifest.agent}" has no finished conversation'
    if manifest.version is not None and manifest.version not in versions:
        known = ", ".join(versions[:20]) or "none"
        return f'{reason} of version "{manifest.version}"; its versions are: {known}'
    return f"{reason} since {manifest.since:%Y-%m-%d %H:%M %Z}" if manifest.since else reason
