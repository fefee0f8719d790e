"""How far the planned trials have come, as the store's log has it."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass, replace

import orjson

from shadowloop.analytics.queries import Row
from shadowloop.assembly.assembler import catch_up, look_up, places_of
from shadowloop.assembly.derived import Derived
from shadowloop.assembly.traces import Trace, load_traces
from shadowloop.records.replays import ReplayedTurn


@dataclass(frozen=True)
class Stored:
    """A trial that is to go on does so after `turns`, as this `attempt`."""

    criteria: str
    finished: bool
    charged_usd: float
    is_estimate: bool
    usd_per_turn: float
    turns: tuple[ReplayedTurn, ...] = ()
    attempt: int = 0


def read_progress(
    derived: Derived, trial_ids: Collection[str], *, retry_failed: bool
) -> dict[str, Stored]:
    catch_up(derived)
    stored = {
        row["run_id"]: Stored(
            row["criteria"],
            row["finished"] and not (retry_failed and _lacks_an_answer(row)),
            row["charged_usd"],
            row["is_estimate"],
            row["charged_usd"] / max(row["turns"], 1),
        )
        for row in look_up(derived, "replay_trials", "run_id", trial_ids)
    }
    traces: dict[str, Trace] = {}
    load_traces(
        derived, places_of(derived, [key for key in stored if not stored[key].finished]), traces
    )
    for trial_id, trace in traces.items():
        if log := trace.replay_log:
            kept = tuple(
                itertools.takewhile(
                    lambda turn: not (retry_failed and is_unanswered(turn)), log.turns
                )
            )
            attempt = log.attempt + (len(kept) < len(log.turns))
            stored[trial_id] = replace(
                stored[trial_id],
                turns=kept,
                attempt=attempt,
                finished=log.is_finished and attempt == log.attempt,
            )
    return stored


def is_unanswered(turn: ReplayedTurn) -> bool:
    """As in an outage. A turn that a limit stopped, or that a fault brought down, is a result."""
    play = turn.play
    return bool(turn.error) and not play.findings and not any(call.fault for call in play.calls)


def _lacks_an_answer(row: Row) -> bool:
    return any(failure["criterion"] == "answer" for failure in orjson.loads(row["failures"]))
