"""What a replay has written under one trace id. Its facts may come in any order, or twice."""

import math
from collections import defaultdict

from shadowloop.records.facts import Fact
from shadowloop.records.replays import (
    Cue,
    Ending,
    Interruption,
    Plan,
    Replay,
    ReplayedTurn,
    read_replay_fact,
)


class ReplayLog:
    """The records under one trace id: those of a trial, or the one that begins a replay."""

    def __init__(self) -> None:
        self.plan: Plan | None = None
        self.replay: Replay | None = None
        self.received_ns = 0  # of the newest plan, or when the replay last went on
        self._turns: dict[int, set[ReplayedTurn]] = defaultdict(set)
        self._endings: set[Ending] = set()
        self._interruptions: set[Interruption] = set()

    def add(self, fact: Fact) -> None:
        record = read_replay_fact(fact)
        if isinstance(record, ReplayedTurn):
            self._turns[record.number].add(record)
        elif isinstance(record, Ending):
            self._endings.add(record)
        elif isinstance(record, Interruption):
            self._interruptions.add(record)
        elif fact.received_ns >= self.received_ns:
            self.received_ns = fact.received_ns
            self.plan, self.replay = (record, None) if isinstance(record, Plan) else (None, record)

    @property
    def attempt(self) -> int:
        return max((turn.attempt for same in self._turns.values() for turn in same), default=0)

    @property
    def turns(self) -> list[ReplayedTurn]:
        """Those that count, up to the first that is missing."""
        turns: list[ReplayedTurn] = []
        while same := self._turns.get(len(turns)):
            turn = max(same, key=lambda each: (each.attempt, -each.started_ns))
            if turns and turn.attempt < turns[-1].attempt:
                break
            turns.append(turn)
        return turns

    @property
    def is_finished(self) -> bool:
        reached = self.attempt, len(self.turns)
        return any((ending.attempt, ending.turns) == reached for ending in self._endings)

    @property
    def charged_usd(self) -> float:
        """Of every attempt, since each was paid for."""
        return math.fsum(each.charged_usd for each in self._paid_for())

    @property
    def is_estimate(self) -> bool:
        """Whether the true cost of some part of `charged_usd` is unknown."""
        steps = (step for same in self._turns.values() for turn in same for step in turn.play.steps)
        is_marked = any(each.is_estimate for each in self._paid_for())
        return is_marked or any(step.cost_usd is None for step in steps)

    def _paid_for(self) -> list[ReplayedTurn | Cue | Ending | Interruption]:
        turns = [turn for same in self._turns.values() for turn in same]
        return [*turns, *(turn.cue for turn in turns), *self._endings, *self._interruptions]
