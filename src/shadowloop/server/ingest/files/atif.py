"""Trajectories in the Agent Trajectory Interchange Format (ATIF), which Harbor writes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import orjson

from shadowloop.formats import chat
from shadowloop.formats.usage import parse_usd
from shadowloop.formats.values import count, fields, identifier, items, json_text, text
from shadowloop.records.base import derive_id
from shadowloop.records.errors import InputError
from shadowloop.records.messages import (
    Image,
    Message,
    Opaque,
    Part,
    Reasoning,
    ToolRequest,
    ToolResult,
    Usage,
)
from shadowloop.server.facts.chats import PARTIAL_LOG, Chat, ChatEntry
from shadowloop.server.facts.transcripts import parse_time_ns
from shadowloop.server.ingest.files.file_format import FileFormat, Located

_Object = Mapping[str, Any]

_ROLES = {"system": "system", "user": "user", "agent": "assistant"}
_ERROR_KEYS = ("is_error", "tool_result_is_error")
_CHANGED_CONTEXT = "the agent changed its context in a way that the trajectory does not show"
_UNMATCHED_RESULTS = "the trajectory does not say which call each result answers"


def _recognizes(value: _Object) -> bool:
    if "schema_version" in value:
        return str(value["schema_version"]).upper().startswith("ATIF")
    firsts = map(fields, items(value.get("steps"))[:1])
    return "agent" in value and any({"step_id", "source"} <= step.keys() for step in firsts)


def _read(values: Iterator[Located]) -> Iterator[Located]:
    for located in values:
        with located.naming_errors():
            found = list(_chats(located.object, None))
        yield from (Located(located.location, one) for one in found)


def _chats(trajectory: _Object, parent: Chat | None) -> Iterator[Chat]:
    """Yield a trajectory's chat, and then those of its sub-agents."""
    if not isinstance(trajectory.get("steps"), list):
        raise InputError('"steps" is missing')
    agent = fields(trajectory.get("agent"))
    name, tools = text(agent.get("name")), chat.parse_tools(agent.get("tool_definitions"))
    # Harbor puts the steps of Claude Code's sub-agents among those of the main agent.
    chains: dict[str | None, list[ChatEntry]] = defaultdict(list)
    for index, step in enumerate(map(fields, trajectory["steps"])):
        if text(step.get("source")) not in _ROLES:
            raise InputError(f'"steps[{index}].source" must be "system", "user" or "agent"')
        extra = fields(step.get("extra"))
        entries = chains[str(extra.get("agent_id")) if extra.get("is_sidechain") else None]
        entries += _entries(step, has_begun=bool(entries) and entries[-1].message.role != "system")

    entries = chains.pop(None, [])
    has_system = any(entry.message.role == "system" for entry in entries[:1])
    efforts = {text(fields(step).get("reasoning_effort")) for step in trajectory["steps"]} - {None}
    found = Chat(
        derive_id(_key(trajectory), parent.key if parent else ""),
        entries,
        text(agent.get("model_name")),
        tools=tools,
        parameters={"reasoning_effort": efforts.pop()} if len(efforts) == 1 else {},
        gap=None if has_system and agent.get("tool_definitions") is not None else PARTIAL_LOG,
        agent=name if parent else None,
        program=parent.program if parent else name or "default",
        is_sub_agent=parent is not None,
        parent_key=parent.key if parent else None,
        conversation=parent.conversation if parent else identifier(trajectory.get("session_id")),
        version=identifier(agent.get("version")),
    )
    yield found
    for chain, entries in chains.items():
        yield replace(
            found,
            key=derive_id(found.key, str(chain)),
            entries=entries,
            gap=PARTIAL_LOG,
            is_sub_agent=True,
            parent_key=found.key,
        )
    for embedded in items(trajectory.get("subagent_trajectories")):
        yield from _chats(fields(embedded), found)


def _key(trajectory: _Object) -> str:
    """Return what tells a trajectory from others.

    Many can share a session's id. With the time of its first own step, a trajectory is known again
    after it has grown. Without one, only all of its content tells.
    """
    steps = (fields(step) for step in trajectory["steps"])
    own = (
        step for step in steps if step["source"] == "agent" and not step.get("is_copied_context")
    )
    first = next(own, {})
    ids = [trajectory.get(key) for key in ("session_id", "trajectory_id")]
    start = [*ids, *map(first.get, ("timestamp", "message", "tool_calls"))]
    known = start if any(ids) and first.get("timestamp") else trajectory
    return derive_id(orjson.dumps(known, option=orjson.OPT_SORT_KEYS))


def _entries(step: _Object, has_begun: bool) -> Iterator[ChatEntry]:
    role = _ROLES[step["source"]]
    requests = [
        ToolRequest(
            identifier(call.get("tool_call_id")),
            text(call.get("function_name")) or "",
            json_text(call.get("arguments") or {}),
        )
        for call in map(fields, items(step.get("tool_calls")))
    ]
    reasoning = text(step.get("reasoning_content"))
    parts = (
        *([Reasoning(reasoning)] if reasoning else ()),
        *_parts(step.get("message")),
        *requests,
    )
    entry = ChatEntry(
        Message(role, parts),
        parse_time_ns(step.get("timestamp")),
        text(step.get("model_name")),
        _usage(fields(step.get("metrics"))),
        gap=_CHANGED_CONTEXT if role == "system" and has_begun else None,
    )
    if step.get("is_copied_context"):
        entry.origin = "copied"
    elif step.get("llm_call_count") == 0:
        entry.origin = "application"
    elif (count(step.get("llm_call_count")) or 1) > 1:
        entry.gap = "a step of the trajectory stands for several model calls"
    yield entry
    yield from _observations(step, requests)


def _observations(step: _Object, requests: Sequence[ToolRequest]) -> Iterator[ChatEntry]:
    """Yield a step's results. Those that name no call answer its last unanswered ones."""
    results = [fields(one) for one in items(fields(step.get("observation")).get("results"))]
    named = [identifier(result.get("source_call_id")) for result in results]
    unanswered = [request.id for request in requests if request.id not in named]
    unnamed = named.count(None)
    gap = _UNMATCHED_RESULTS if unnamed and unanswered and unnamed != len(unanswered) else None
    unanswered = unanswered[-unnamed:][::-1]
    for result, call_id in zip(results, named, strict=True):
        shown = Message("tool", tuple(_parts(result.get("content"))))
        if call_id or unanswered:
            extras = [result.get("extra"), step.get("extra") if len(results) == 1 else None]
            failed = any(fields(extra).get(key) is True for extra in extras for key in _ERROR_KEYS)
            answer = ToolResult(call_id or unanswered.pop(), shown.text, failed)
            has_media = any(isinstance(part, (Image, Opaque)) for part in shown.parts)
            shown = Message("tool", (answer, *[Opaque("tool result with media")] * has_media))
        if shown.parts:
            yield ChatEntry(shown, gap=gap)


def _parts(content: object) -> Iterator[Part]:
    for block in content if isinstance(content, list) else [content] * bool(content):
        path = text(fields(fields(block).get("source")).get("path"))
        if path is None:
            yield from chat.parse_content([block])
        elif fields(block).get("type") == "image" and path.startswith(("http:", "https:", "data:")):
            yield Image(path)
        else:
            yield Opaque("a file beside the trajectory")


def _usage(metrics: _Object) -> Usage | None:
    extra = fields(metrics.get("extra"))
    usage = Usage(
        count(metrics.get("prompt_tokens")),
        count(metrics.get("completion_tokens")),
        count(metrics.get("cached_tokens")) or 0,
        count(extra.get("cache_creation_input_tokens")) or 0,
        count(extra.get("reasoning_tokens", extra.get("reasoning_output_tokens"))),
        stated_usd=parse_usd(metrics.get("cost_usd")) or None,  # Writers put 0 for unknown.
    )
    return None if usage == Usage() else usage


ATIF = FileFormat("ATIF trajectories", _recognizes, _read)
