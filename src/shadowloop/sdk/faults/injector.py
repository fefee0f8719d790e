"""Count the attempts at each call, draw its fault, and make the answer that the fault gives."""

import json
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from shadowloop.records.config import Agent
from shadowloop.records.faults import Fault, FaultKind
from shadowloop.records.runs import Effect
from shadowloop.rules.idempotency import Subject, subject_of
from shadowloop.rules.replay.fault_draws import draw
from shadowloop.sdk.faults.errors import error_for
from shadowloop.sdk.faults.results import MALFORMED, blank_result, emptied, padded
from shadowloop.sdk.interceptor import Answer
from shadowloop.sdk.snapshots import Snapshot


class Spoiled(NamedTuple):
    """`noted` is the result to keep. `kind` is None where the fault found nothing to spoil."""

    answer: Answer
    kind: FaultKind | None
    noted: str


@dataclass(frozen=True)
class Strike:
    fault: Fault
    effect: Effect
    delay_s: float

    @property
    def makes_the_call(self) -> bool:
        """A read is made for the shape of its result. A write with such an answer is not."""
        kind = self.fault.kind
        is_for_shape = kind in ("malformed", "empty") and self.effect == "read"
        return is_for_shape or kind in ("latency", "huge", "lost_answer")

    def spoil(
        self, true: Answer | None, function: Callable[..., Any] | None, *, failed: bool = False
    ) -> Spoiled:
        """`true` is the answer of the call, if it was made. `function` is the tool's body."""
        true = true or Answer(blank_result(function))
        kind, noted = self.fault.kind, None
        if kind == "latency":
            answer = true
        elif kind == "huge":
            huge = None if true.error else padded(true.value, self.fault.size)
            if huge is None:
                return Spoiled(true, None, true.text)
            answer = _returning(huge)
            noted = f"{true.text}\n[and {self.fault.size:,} characters of padding]"
        elif kind == "empty":
            answer = _returning(emptied(blank_result(function) if true.error else true.value))
        elif kind == "malformed" and isinstance(true.value, str):
            answer = _returning(MALFORMED)
        elif kind == "malformed":  # a tool that gives parsed data would have failed to parse it
            unparsed = json.JSONDecodeError("Unterminated string", MALFORMED, len(MALFORMED) - 1)
            answer = self._raising(unparsed)
        else:
            answer = self._raising(error_for(self.fault, function))
            if kind == "lost_answer" and failed:
                kind = "timeout"  # what was lost was a refusal
        return Spoiled(replace(answer, delay_s=self.delay_s), kind, noted or answer.text)

    def _raising(self, error: Exception) -> Answer:
        if self.fault.raises:
            return Answer(error=error, text=Snapshot().text(f"{type(error).__name__}: {error}"))
        return _returning(f"Error: {error}")


class Injector:
    def __init__(self, faults: Sequence[Fault], seed: str, agent: Agent) -> None:
        self._faults, self._seed, self._agent = faults, seed, agent
        self._attempts: Counter[Subject] = Counter()
        self._lock = threading.Lock()

    def strike(self, tool: str, arguments: str | None, effect: Effect) -> Strike | None:
        if not self._faults:
            return None
        subject = subject_of(tool, arguments, self._agent)
        with self._lock:
            self._attempts[subject] += 1
            attempt = self._attempts[subject]
        drawn = draw(self._faults, self._seed, subject, effect, attempt)
        return drawn and Strike(drawn[0], effect, drawn[1])


def _returning(value: object) -> Answer:
    return Answer(value, text=value if isinstance(value, str) else Snapshot().json(value))
