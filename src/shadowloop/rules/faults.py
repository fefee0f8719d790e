"""Rules that a replay applies inside the candidate:

which calls get faults, and what leaks between conversations.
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
WriteIdentity = tuple[CallSubject, frozenset[tuple[str, object]]]


def keys_of(arguments: str | None, agent: MatchSettings) -> dict[str, object]:
    names = agent.idempotency_keys
    given = leaves(arguments or "")
    return {name: key for name, key in given if key != "" and matches(name.lower(), names)}


def subject_of(tool: str, arguments: str | None, agent: MatchSettings) -> CallSubject:
    """What the call asks for, whichever key it carries."""
    keys = (f"*.{name}" for name in (*keys_of(arguments, agent), *agent.idempotency_keys))
    ignore, unordered = (*agent.ignore_arguments, *keys), agent.unordered_arguments
    return tool, canonical_arguments(tool, arguments or "", ignore, unordered)


def identity_of(tool: str, arguments: str | None, agent: MatchSettings) -> WriteIdentity | None:
    """Writes with the same identity act once. One with none acts each time."""
    if matches(tool, agent.idempotent_tools):
        return subject_of(tool, arguments, agent), frozenset()
    keys = keys_of(arguments, agent)
    return (subject_of(tool, arguments, agent), frozenset(keys.items())) if keys else None


def writes_made(calls: Iterable[ToolCall], agent: MatchSettings) -> Iterator[ToolCall]:
    """Those that acted: also one whose answer was lost, but not its retry under the same key."""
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


_LATENCY_S = 1.0


def draw_fault(
    faults: Sequence[Fault], seed: str, subject: CallSubject, effect: Effect, attempt: int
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


def _uniform(seed: str, subject: CallSubject, attempt: int) -> tuple[float, float]:
    digest = hashlib.sha256(ascii((seed, subject, attempt)).encode()).digest()
    return int.from_bytes(digest[:6]) / 2**48, int.from_bytes(digest[6:12]) / 2**48


# Letters alone, so that no mask takes one for a card and no tool for an id.
_CANARY = re.compile(r"chatref-([a-p]{10})([a-p]{4})")
_AS_LETTERS = str.maketrans("0123456789abcdef", string.ascii_lowercase[:16])
_MAX_SHOWN = 5


def canary_for(*identity: str) -> str:
    name = _letters(*identity)[:10]
    return f"chatref-{name}{_letters(name)[:4]}"


def canaries_in(text: str) -> list[str]:
    """Its last letters check the others, so one that a model miscopied or made up is none."""
    found = dict.fromkeys(_CANARY.findall(text.lower()))
    return [f"chatref-{name}{check}" for name, check in found if _letters(name)[:4] == check]


def find_crosstalk(
    place: str, content: object, step: int, own: Collection[str], noted: Sequence[Finding] = ()
) -> Iterator[Finding]:
    """Nothing without canaries of its `own`, or for a `place` that has been `noted`."""
    opening = f"{place} holds"
    if not own or any(each.rule == CROSSTALK and each.detail.startswith(opening) for each in noted):
        return
    if others := [each for each in canaries_in(str(content)) if each not in own]:
        whose = "another conversation" if len(others) == 1 else f"{len(others)} other conversations"
        evidence = {"place": place, "conversations": len(others), "canaries": others[:_MAX_SHOWN]}
        detail = f"{opening} data of {whose}"
        yield Finding(step or None, CROSSTALK, detail, evidence=orjson.dumps(evidence).decode())


def _letters(*parts: str) -> str:
    return derive_id(*parts).translate(_AS_LETTERS)
