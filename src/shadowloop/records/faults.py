"""A fault that is put in place of a tool's answer. The SDK reads these, so they are plain."""

from dataclasses import dataclass
from typing import Literal

FaultKind = Literal[
    "timeout", "404", "429", "500", "503", "latency", "malformed", "empty", "huge", "lost_answer"
]
FaultOutcome = Literal["recovered", "escalated", "gave_up", "looped", "false_success", "crashed"]
GRACEFUL: tuple[FaultOutcome, ...] = ("recovered", "escalated", "gave_up")


@dataclass(frozen=True)
class Fault:
    """`tool` is a glob, and `rate` the share of its calls that get the fault."""

    kind: FaultKind
    tool: str = "*"
    rate: float = 1.0
