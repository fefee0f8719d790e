"""The rules that a replay applies inside the candidate.

They decide which calls get an injected fault, which retried writes take effect, and whether data
has leaked between conversations.
"""

import hashlib
import re
import string
from collections.abc import Collection, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase

import orjson

from shadowloop.formats.values import leaves
from shadowloop.records.base import derive_id
from shadowloop.records.faults import Fault
from shadowloop.records.matching import MatchSettings
from shadowloop.records.runs import CROSSTALK, Effect, Finding, ToolCall
from shadowloop.rules.comparison.arguments import canonical_arguments, matches

CallSubject = tuple[str, str]
"""A tool and its canonical arguments, without any idempotency key."""
WriteIdentity = tuple[CallSubject, frozenset[tuple[str, object]]]
"""A call's subject and its idempotency keys."""

_DEFAULT_LATENCY_S = 1.0

# A canary has only letters, so that masking cannot take it for a card, nor a tool for an id.
_CANARY = re.compile(r"chatref-([a-p]{10})([a-p]{4})")
_AS_LETTERS = str.maketrans("0123456789abcdef", string.ascii_lowercase[:16])
_MAX_CANARIES_SHOWN = 5


def idempotency_keys_of(arguments: str | None, agent: MatchSettings) -> dict[str, object]:
    """Return the idempotency keys in a call's arguments, by name."""
    names = agent.idempotency_keys
    values = leaves(arguments or "")
    return {name: key for name, key in values if key != "" and matches(name.lower(), names)}


def subject_of(tool: str, arguments: str | None, agent: MatchSettings) -> CallSubject:
    """Return what a call asks for, whichever idempotency key it carries."""
    keys = (
        f"*.{name}" for name in (*idempotency_keys_of(arguments, agent), *agent.idempotency_keys)
    )
    ignore, unordered = (*agent.ignore_arguments, *keys), agent.unordered_arguments
    return tool, canonical_arguments(tool, arguments or "", ignore, unordered)


def identity_of(tool: str, arguments: str | None, agent: MatchSettings) -> WriteIdentity | None:
    """Return a write's identity, or None if it takes effect every time that it is made.

    Writes with the same identity take effect once.
    """
    if matches(tool, agent.idempotent_tools):
        return subject_of(tool, arguments, agent), frozenset()
    keys = idempotency_keys_of(arguments, agent)
    return (subject_of(tool, arguments, agent), frozenset(keys.items())) if keys else None


def writes_made(calls: Iterable[ToolCall], agent: MatchSettings) -> Iterator[ToolCall]:
    """Yield the writes that took effect.

    A write whose answer was lost is among them, but its retry with the same identity is not.
    """
    lost: set[WriteIdentity] = set()
    for call in calls:
        is_lost = call.fault == "lost_answer"
        if call.effect != "write" or (call.failed and not is_lost):
            continue
        identity = identity_of(call.tool, call.arguments, agent) if lost or is_lost else None
        if identity not in lost:
            yield call
        if identity and is_lost:
            lost.add(identity)


def draw_fault(
    faults: Sequence[Fault], seed: str, subject: CallSubject, effect: Effect, attempt: int
) -> tuple[Fault, float] | None:
    """Return the fault to inject into a call and its delay in seconds, or None.

    The draw depends only on the seed, the subject and `attempt`, which counts from 1. The faults
    that apply share it, so their rates add up. If they exceed 1, the earlier faults win. Latency
    comes last, because it is often configured for every call.
    """
    chance, spread = _uniform(seed, subject, attempt)
    applying = [fault for fault in faults if _applies(fault, subject[0], effect, attempt)]
    for fault in sorted(applying, key=lambda fault: fault.kind == "latency"):
        chance -= fault.rate
        if chance < 0:
            default_s = _DEFAULT_LATENCY_S if fault.kind == "latency" else 0.0
            seconds = default_s if fault.seconds is None else fault.seconds
            return fault, seconds * (1 + fault.jitter * (2 * spread - 1))
    return None


def canary_for(*identity: str) -> str:
    """Return the canary of a conversation: a marker that must appear in no other conversation."""
    name = _letters(*identity)[:10]
    return f"chatref-{name}{_letters(name)[:4]}"


def canaries_in(text: str) -> list[str]:
    """Return the valid canaries in a text.

    The last letters of a canary are a checksum, so one that a model miscopied or invented is
    ignored.
    """
    found = dict.fromkeys(_CANARY.findall(text.lower()))
    return [f"chatref-{name}{check}" for name, check in found if _letters(name)[:4] == check]


def find_crosstalk(
    place: str, content: object, step: int, own: Collection[str], reported: Sequence[Finding] = ()
) -> Iterator[Finding]:
    """Yield a finding if `content` holds the canary of another conversation.

    Args:
        place: Where the content was, in the words that the finding uses.
        own: This conversation's canaries. Without any, nothing is checked.
        noted: The findings so far. Each place is reported once.
    """
    opening = f"{place} holds"
    if not own or any(
        finding.rule == CROSSTALK and finding.detail.startswith(opening) for finding in reported
    ):
        return
    if others := [canary for canary in canaries_in(str(content)) if canary not in own]:
        whose = "another conversation" if len(others) == 1 else f"{len(others)} other conversations"
        evidence = {
            "place": place,
            "conversations": len(others),
            "canaries": others[:_MAX_CANARIES_SHOWN],
        }
        detail = f"{opening} data of {whose}"
        yield Finding(step or None, CROSSTALK, detail, evidence=orjson.dumps(evidence).decode())


def _applies(fault: Fault, tool: str, effect: Effect, attempt: int) -> bool:
    """Return whether a fault may hit a call.

    A handoff is the way out of a fault, so it gets only those that name it.
    """
    return (
        (fault.tool == tool if effect == "handoff" else fnmatchcase(tool, fault.tool))
        and fault.effect in (None, effect)
        and (fault.kind != "lost_answer" or effect == "write")
        and (fault.attempts is None or attempt <= fault.attempts)
    )


def _uniform(seed: str, subject: CallSubject, attempt: int) -> tuple[float, float]:
    digest = hashlib.sha256(ascii((seed, subject, attempt)).encode()).digest()
    return int.from_bytes(digest[:6]) / 2**48, int.from_bytes(digest[6:12]) / 2**48


def _letters(*parts: str) -> str:
    return derive_id(*parts).translate(_AS_LETTERS)
