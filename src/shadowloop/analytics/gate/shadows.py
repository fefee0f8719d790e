"""A candidate's shadows as the tables `units`, `paired` and `candidate_runs`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import orjson
import pyarrow as pa

from shadowloop.analytics.queries import Connection, Queries, Row
from shadowloop.records.candidates import Candidate
from shadowloop.records.gate_limits import Evidence
from shadowloop.rules.sampling import has_labels, is_sampled

_SQL = Queries("shadowloop.analytics.gate")

# How long a conversation with no shadow at all is expected to get one. Past that it was never
# taken up, as when `serve` was down, and which ones those are does not depend on the answers.
_EXPECTED_WITHIN_S = 900


@dataclass(frozen=True, kw_only=True)
class Shadowing:
    """`mirrored` is the version whose runs were shadowed, and the control's name.

    It is `reference` too, unless the shadows are compared with operators.
    """

    agent: str
    candidate: str
    definition: str
    reference: str
    mirrored: str
    configured: Candidate | None
    control_definition: str | None
    awaits_control: bool
    evidence: Evidence


def newest_definition(stored: Sequence[Row], name: str, configured: Candidate | None) -> Row | None:
    """`stored` is newest first. A configured definition is a prefix where its code is elsewhere."""
    prefix = configured.definition if configured else ""
    own = (row for row in stored if row["candidate"] == name)
    return next((row for row in own if row["definition"].startswith(prefix)), None)


def _is_taken(run: Row, candidate: Candidate) -> bool:
    is_in_sample = is_sampled(run["unit"], candidate.sample)
    return is_in_sample and has_labels(orjson.loads(run["labels"]), candidate)


def load_shadows(
    connection: Connection, shadowing: Shadowing, trip_rules: Sequence[str], now_s: float
) -> float:
    """Returns the time at which the tables would change though the store did not."""
    candidate = {
        "agent": shadowing.agent,
        "candidate": shadowing.candidate,
        "definition": shadowing.definition,
    }
    sides = {
        **candidate,
        "mirrored": shadowing.mirrored,
        "control_definition": shadowing.control_definition,
    }
    _SQL.execute(connection, "shadow_steps", **sides)
    _SQL.execute(
        connection,
        "shadow_recorded",
        agent=shadowing.agent,
        mirrored=shadowing.mirrored,
        since_s=now_s - _EXPECTED_WITHIN_S,
    )
    _SQL.execute(connection, "shadow_runs", **candidate)
    _SQL.execute(
        connection,
        "shadow_assertions",
        agent=shadowing.agent,
        mirrored=shadowing.mirrored,
        control_definition=shadowing.control_definition,
    )
    owed = _owed(connection, shadowing.configured, now_s)
    run_ids = pa.array([run["run_id"] for run in owed], pa.string())
    connection.register("owed", pa.table({"run_id": run_ids}))
    _SQL.execute(
        connection,
        "shadow_pairs",
        **sides,
        reference=shadowing.reference,
        evidence=shadowing.evidence,
    )
    _SQL.execute(
        connection, "shadow_units", awaits_control=shadowing.awaits_control, trip_rules=trip_rules
    )
    oldest_s: float = min(
        (run["active_s"] for run in owed if not run["is_begun"]), default=math.inf
    )
    return oldest_s + _EXPECTED_WITHIN_S


def _owed(connection: Connection, configured: Candidate | None, now_s: float) -> list[Row]:
    """The runs that have no shadow yet and should get one."""
    return [
        run
        for run in _SQL.rows(connection, "shadow_untaken", since_s=now_s - _EXPECTED_WITHIN_S)
        if (_is_taken(run, configured) if configured else run["is_begun"])
    ]
