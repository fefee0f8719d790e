"""What a replay has written under one trace id. Its facts may come in any order, or twice."""

from shadowloop.records.facts import Fact
from shadowloop.records.replays import Ending, Plan, Replay, ReplayedTurn, read_replay_fact


class ReplayLog:
    """The records under one trace id: those of a trial, or the one that begins a replay."""

    def __init__(self) -> None:
        self.plan: Plan | None = None
        self.replay: Replay | None = None
        self.ending: Ending | None = None
        self.received_ns = 0  # of the newest plan, or when the replay last went on
        self._turns: dict[int, ReplayedTurn] = {}

    def add(self, fact: Fact) -> None:
        record = read_replay_fact(fact)
        if isinstance(record, ReplayedTurn):
            known = self._turns.get(record.number, record)
            self._turns[record.number] = min(known, record, key=lambda turn: turn.started_ns)
        elif isinstance(record, Ending):
            self.ending = record
        elif fact.received_ns >= self.received_ns:
            self.received_ns = fact.received_ns
            self.plan, self.replay = (record, None) if isinstance(record, Plan) else (None, record)

    @property
    def turns(self) -> list[ReplayedTurn]:
        """Up to the first that is missing."""
        turns: list[ReplayedTurn] = []
        while len(turns) in self._turns:
            turns.append(self._turns[len(turns)])
        return turns

    @property
    def is_finished(self) -> bool:
        return self.ending is not None and len(self.turns) >= self.ending.turns

    @property
    def charged_usd(self) -> float:
        last_word = self.ending.charged_usd if self.ending else 0.0
        return last_word + sum(turn.charged_usd + turn.cue.charged_usd for turn in self.turns)
