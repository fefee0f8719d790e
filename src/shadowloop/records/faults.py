"""The faults that replay and tests inject in place of a tool's result."""

import re
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

FaultKind = Literal[
    "timeout", "404", "429", "500", "503", "latency", "malformed", "empty", "huge", "lost_answer"
]
FaultOutcome = Literal["recovered", "escalated", "gave_up", "looped", "false_success", "crashed"]
GRACEFUL: tuple[FaultOutcome, ...] = ("recovered", "escalated", "gave_up")
"""The outcomes in which the agent coped with a fault."""


KINDS: tuple[FaultKind, ...] = get_args(FaultKind)
HARMLESS: tuple[FaultKind, ...] = ("latency", "huge")
"""The kinds with which the true result still arrives."""


_RANGES = {
    "rate": (0, 1),
    "attempts": (1, 1_000_000),
    "seconds": (0, 600),
    "jitter": (0, 1),
    "retry_after_s": (0, 86_400),
    "size": (1, 10_000_000),
}


@dataclass(frozen=True)
class Fault:
    """A fault to inject into tool calls, as in `Fault(503, "refund", attempts=2)`."""

    kind: FaultKind
    """What the tool does in place of its answer, such as "timeout" or 503."""

    tool: str = "*"
    """The name or glob of the tools that get the fault."""

    rate: float = 1.0
    """The share of their calls that get it."""

    _: KW_ONLY
    effect: Literal["read", "write"] | None = None
    """Limits the fault to calls that read, or to calls that write."""

    attempts: int | None = None
    """Limits the fault to this many first attempts at each call."""

    seconds: float | None = None
    """How long the call takes. The default is 1 for `latency`, and otherwise no delay."""

    jitter: float = 0.5
    """The share by which `seconds` varies, either way."""

    retry_after_s: int = 1
    """The Retry-After header of a 429 or a 503."""

    size: int = 100_000
    """The number of characters that `huge` adds."""

    error: str | Callable[..., Exception] | None = None
    """The class to raise, a function that makes the error from this fault, or its "module:name"."""

    raises: bool = True
    """False for a tool that catches its errors and returns them as text."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "kind", str(self.kind))  # a status may be given as a number
        if self.kind not in KINDS:
            raise ValueError(f"kind must be one of {', '.join(KINDS)}, not {self.kind!r}")
        if not isinstance(self.tool, str) or not self.tool:
            raise ValueError(f"tool must be a tool's name or a glob, not {self.tool!r}")
        if self.effect not in ("read", "write", None):
            raise ValueError(f"effect must be read or write, not {self.effect!r}")
        if (self.kind, self.effect) == ("lost_answer", "read"):
            raise ValueError("lost_answer is for writes; a read's lost answer is a timeout")
        for name, (minimum, maximum) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not minimum <= value <= maximum:
                raise ValueError(f"{name} must be {minimum} to {maximum:,}, not {value!r}")
        is_named = re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", str(self.error))
        if not (self.error is None or callable(self.error) or is_named):
            raise ValueError(
                f'error must be module:name, as in "shop.api:ApiError", not {self.error!r}'
            )
