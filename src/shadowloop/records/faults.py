"""A fault that is put in place of a tool's answer. The SDK reads these, so they are plain."""

import re
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

FaultKind = Literal[
    "timeout", "404", "429", "500", "503", "latency", "malformed", "empty", "huge", "lost_answer"
]
FaultOutcome = Literal["recovered", "escalated", "gave_up", "looped", "false_success", "crashed"]
GRACEFUL: tuple[FaultOutcome, ...] = ("recovered", "escalated", "gave_up")

KINDS: tuple[FaultKind, ...] = get_args(FaultKind)
HARMLESS: tuple[FaultKind, ...] = ("latency", "huge")  # the true answer still arrives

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
    """`tool` is a glob, and `rate` the share of its calls that get the fault.

    effect: only the calls that read, or only those that write.
    attempts: only the first n attempts at each call.
    seconds: how long the call takes. By default that is 1 for `latency`, and else nothing.
    jitter: the share by which `seconds` varies, either way.
    retry_after_s: the Retry-After header of a 429 or a 503.
    size: the characters that `huge` adds.
    error: the class to raise, or a function of this fault that makes the error, or
        "module:name" of either.
    raises: False for a tool that catches its errors, and returns them as text.
    """

    kind: FaultKind
    tool: str = "*"
    rate: float = 1.0
    _: KW_ONLY
    effect: Literal["read", "write"] | None = None
    attempts: int | None = None
    seconds: float | None = None
    jitter: float = 0.5
    retry_after_s: int = 1
    size: int = 100_000
    error: str | Callable[..., Exception] | None = None
    raises: bool = True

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
        for name, (least, most) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not least <= value <= most:
                raise ValueError(f"{name} must be {least} to {most:,}, not {value!r}")
        is_named = re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", str(self.error))
        if not (self.error is None or callable(self.error) or is_named):
            raise ValueError(
                f'error must be module:name, as in "shop.api:ApiError", not {self.error!r}'
            )
