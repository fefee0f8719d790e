"""How far the planned trials have come, as the store's log has it."""

from collections.abc import Collection
from dataclasses import dataclass, field

from shadowloop.assembly.assembler import catch_up
from shadowloop.assembly.derived import Derived
from shadowloop.assembly.traces import Trace, load_traces
from shadowloop.records.replays import ReplayedTurn


@dataclass(frozen=True)
class Stored:
    """`turns` are loaded only for a trial that is to go on."""

    criteria: str
    finished: bool
    charged_usd: float
    turns: list[ReplayedTurn] = field(default_factory=list)


def read_progress(derived: Derived, trial_ids: Collection[str]) -> dict[str, Stored]:
    catch_up(derived)
    rows = derived.segments.look_up("replay_trials", "run_id", trial_ids)
    stored = {
        row["run_id"]: Stored(row["criteria"], row["finished"], row["charged_usd"]) for row in rows
    }
    traces: dict[str, Trace] = {}
    load_traces(
        derived, derived.places([row["run_id"] for row in rows if not row["finished"]]), traces
    )
    for trial_id, trace in traces.items():
        stored[trial_id].turns.extend(trace.replay_log.turns if trace.replay_log else ())
    return stored
