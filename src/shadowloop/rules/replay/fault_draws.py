"""Which call gets which fault. Only the seed and the call decide, never time or order."""

import hashlib
from collections.abc import Sequence
from fnmatch import fnmatchcase

from shadowloop.records.faults import Fault
from shadowloop.records.runs import Effect
from shadowloop.rules.idempotency import Subject

_LATENCY_S = 1.0


def draw(
    faults: Sequence[Fault], seed: str, subject: Subject, effect: Effect, attempt: int
) -> tuple[Fault, float] | None:
    """The fault, and the seconds that it takes. `attempt` counts from 1.

    The faults that apply share one draw, so their rates add up. Past 1 the earlier ones win, and
    latency, which may well be asked for every call, takes what is left.
    """
    chance, spread = _uniform(seed, subject, attempt)
    applying = [fault for fault in faults if _applies(fault, subject[0], effect, attempt)]
    for fault in sorted(applying, key=lambda fault: fault.kind == "latency"):
        chance -= fault.rate
        if chance < 0:
            usual = _LATENCY_S if fault.kind == "latency" else 0.0
            seconds = usual if fault.seconds is None else fault.seconds
            return fault, seconds * (1 + fault.jitter * (2 * spread - 1))
    return None


def _applies(fault: Fault, tool: str, effect: Effect, attempt: int) -> bool:
    """A handoff is the way out of a fault, so it gets only those that name it."""
    return (
        (fault.tool == tool if effect == "handoff" else fnmatchcase(tool, fault.tool))
        and fault.effect in (None, effect)
        and (fault.kind != "lost_answer" or effect == "write")
        and (fault.attempts is None or attempt <= fault.attempts)
    )


def _uniform(seed: str, subject: Subject, attempt: int) -> tuple[float, float]:
    digest = hashlib.sha256(ascii((seed, subject, attempt)).encode()).digest()
    return int.from_bytes(digest[:6]) / 2**48, int.from_bytes(digest[6:12]) / 2**48
