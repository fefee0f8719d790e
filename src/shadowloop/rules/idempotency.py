"""When a repeated call is the same request, which a back end carries out once."""

from collections.abc import Iterable, Iterator

from shadowloop.records.config import Agent
from shadowloop.records.runs import ToolCall
from shadowloop.rules.arguments import canonical_arguments, matches
from shadowloop.rules.assertions.identifiers import leaves

Subject = tuple[str, str]
Identity = tuple[Subject, frozenset[tuple[str, object]]]


def keys_of(arguments: str | None, agent: Agent) -> dict[str, object]:
    names = agent.assertions.idempotency_keys
    given = leaves(arguments or "")
    return {name: key for name, key in given if key != "" and matches(name.lower(), names)}


def subject_of(tool: str, arguments: str | None, agent: Agent) -> Subject:
    """What the call asks for, whichever key it carries."""
    keys = (
        f"*.{name}" for name in (*keys_of(arguments, agent), *agent.assertions.idempotency_keys)
    )
    ignore, unordered = (*agent.ignore_arguments, *keys), agent.unordered_arguments
    return tool, canonical_arguments(tool, arguments or "", ignore, unordered)


def identity_of(tool: str, arguments: str | None, agent: Agent) -> Identity | None:
    """Writes with the same identity act once. One with none acts each time."""
    if matches(tool, agent.assertions.idempotent_tools):
        return subject_of(tool, arguments, agent), frozenset()
    keys = keys_of(arguments, agent)
    return (subject_of(tool, arguments, agent), frozenset(keys.items())) if keys else None


def writes_made(calls: Iterable[ToolCall], agent: Agent) -> Iterator[ToolCall]:
    """Those that acted: also one whose answer was lost, but not its retry under the same key."""
    lost: set[Identity] = set()
    for call in calls:
        is_lost = call.fault == "lost_answer"
        if call.effect != "write" or (call.failed and not is_lost):
            continue
        identity = identity_of(call.tool, call.arguments, agent) if lost or is_lost else None
        if identity not in lost:
            yield call
        if identity and is_lost:
            lost.add(identity)
