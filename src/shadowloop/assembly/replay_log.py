"""What a replay has written under one trace id. Its facts may come in any order, or twice."""

import math
from collections import defaultdict

from shadowloop.records.facts import Fact
from shadowloop.records.replays import Ending, Plan, Replay, ReplayedTurn, read_replay_fact


class ReplayLog:
    """The records under one trace id: those of a trial, or the one that begins a replay."""

    def __init__(self) -> None:
        self.plan: Plan | None = None
        self.replay: Replay | None = None
        self.received_ns = 0  # of the newest plan, or when the replay last went on
        self._turns: dict[int, set[ReplayedTurn]] = defaultdict(set)
        self._endings: set[Ending] = set()

    def add(self, fact: Fact) -> None:
        record = read_replay_fact(fact)
        if isinstance(record, ReplayedTurn):
            self._turns[record.number].add(record)
        elif isinstance(record, Ending):
            self._endings.add(record)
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
        turns = (turn for same in self._turns.values() for turn in same)
        charges = [turn.charged_usd + turn.cue.charged_usd for turn in turns]
        return math.fsum([*charges, *(ending.charged_usd for ending in self._endings)])
