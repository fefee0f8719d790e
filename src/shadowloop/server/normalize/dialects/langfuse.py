"""The spans of the Langfuse SDK, which it calls observations."""

import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any

from shadowloop.formats import chat
from shadowloop.formats.requests import DEFAULT_PARAMETERS
from shadowloop.formats.usage import parse_tier, parse_usage, usage_attributes
from shadowloop.formats.values import count, fields, items, parse_json, text
from shadowloop.records import attributes as names
from shadowloop.server.normalize.dialects.base import (
    ENTRY,
    GAP,
    Dialect,
    Values,
    as_request,
    is_item,
    json_or_text,
)
from shadowloop.server.normalize.dialects.genai_content import HISTORY_UNKNOWN
from shadowloop.server.normalize.dialects.traced import (
    from_chain,
    from_counts,
    from_metadata,
    from_model,
    from_tool,
    given_only,
    under,
)
from shadowloop.server.normalize.spans import StoredSpan

MEDIA_ELSEWHERE = "the input refers to an image or a file that only Langfuse holds"

_PREFIX = "langfuse.observation."
_ROOT_MARKS = ("langfuse.internal.is_app_root", "langfuse.internal.as_root")
_MARKS = (
    *(f"{_PREFIX}type", f"{_PREFIX}model.name", *_ROOT_MARKS),
    *("langfuse.trace.name", "langfuse.session.id"),
)
# LangChain's handler takes whatever has "agent" in its name for one.
_PART_OF_A_CHAIN = re.compile(r"Runnable.*|.*OutputParser|.*Middleware\..*")
_PAUSE = re.compile(r"\W*(?:Graph|Node)?Interrupt\b")
# The OpenAI wrapper records these whether or not they were sent.
_ALWAYS_RECORDED = {"temperature", "top_p", "frequency_penalty", "presence_penalty"}
# The words in the names of token counts, and LangChain's names for those counts.
_PARTS = {
    "cache_read|cached": "cache_read",
    "cache_creation|cache_write|ephemeral": "cache_creation",
    "1h": "ephemeral_1h_input_tokens",
    "audio": "audio",
    "reasoning": "reasoning",
    "flex": "flex",
    "priority": "priority",
}
_REQUEST = (
    *(names.SYSTEM_INSTRUCTIONS, names.INPUT_MESSAGES, names.API, GAP, names.UNRECORDED),
    *(names.PREVIOUS_RESPONSE, names.PROVIDER_CONVERSATION),
)


def with_observation(span: StoredSpan, found: Values) -> Values:
    """Return another dialect's translation, with what it lacks taken from Langfuse's attributes.

    In an export, Langfuse has moved each instrumentation's content into an input and an output.
    """
    known = {**span.attributes, **found}
    own, operation = _translate(span), known.get(names.OPERATION)
    if operation in names.MODEL_OPERATIONS:
        operation = "chat"
    is_open = operation is None and names.OPERATION not in found
    if own.get(names.OPERATION) != operation and (
        not is_open or own.get(names.OPERATION) == "invoke_agent"
    ):
        own = _about_the_trace(span, _metadata(span))
    if known.get(names.INPUT_MESSAGES):
        own = {name: own[name] for name in own if name not in _REQUEST}
    elif any(sent["role"] == "system" for sent in own.get(names.INPUT_MESSAGES, [])[:1]):
        found = found | {names.SYSTEM_INSTRUCTIONS: None}
    if known.get(names.INPUT_TOKENS) is not None:
        own = {name: own[name] for name in own if not name.startswith("gen_ai.usage.")}
    if own.get(names.PARAMETERS):
        theirs = given_only(dict(fields(parse_json(known.get(names.PARAMETERS)))))
        found = found | {names.PARAMETERS: own[names.PARAMETERS] | theirs}
    return found | {name: own[name] for name in own if known.get(name) in (None, [], {})}


def _translate(span: StoredSpan) -> Values:
    values, metadata = under(span, _PREFIX), _metadata(span)
    kind = str(values.get("type") or ("generation" if "model.name" in values else "span")).lower()
    found: Values = {}
    if kind == "generation":
        found = _generation(values, metadata) | _billing(values) | _first_chunk(span, values)
    elif kind == "embedding":
        found = {names.OPERATION: "embeddings"} | _billing(values)
    elif kind == "tool":
        name = text(span.attributes.get(names.TOOL_NAME)) or span.name
        found = from_tool(name, _keywords(values.get("input")), _output(values), metadata)
        if _PAUSE.match(text(values.get("status_message")) or ""):
            found[names.STATUS] = "paused"
    elif kind == "agent" and not _is_part_of_a_chain(span, metadata):
        found = {names.OPERATION: "invoke_agent", names.AGENT_NAME: span.name}
    else:
        found = from_chain(span.name, metadata)
    return _about_the_trace(span, metadata) | given_only(found)


def _metadata(span: StoredSpan) -> Values:
    """Return an observation's metadata. Newer SDKs write each value as JSON, and texts too."""
    whole = fields(parse_json(span.attributes.get(f"{_PREFIX}metadata")))
    return {**whole, **{k: _decoded(v) for k, v in under(span, f"{_PREFIX}metadata.").items()}}


def _decoded(value: object) -> object:
    is_json = isinstance(value, str) and value.startswith(('"', "{", "["))
    return (parse_json(value) or value) if is_json else value


def _about_the_trace(span: StoredSpan, metadata: Mapping[str, Any]) -> Values:
    values = span.attributes
    is_root = span.parent_id is None or any(values.get(mark) for mark in _ROOT_MARKS)
    trace_name = values.get("langfuse.trace.name") if is_root or span.is_entry else None
    found = from_metadata(span, metadata, trace_name or (span.name if is_root else None))
    session = values.get("langfuse.session.id") or metadata.get("langfuse_session_id")
    release = values.get("langfuse.release") or span.resource.get("langfuse.release")
    found |= {
        names.CONVERSATION: session or found[names.CONVERSATION],
        names.AGENT_VERSION: values.get("langfuse.version")
        or (None if "service.version" in span.resource else release),
        names.ERROR_TYPE: "error" if values.get(f"{_PREFIX}level") == "ERROR" else None,
        ENTRY: is_root or None,
    }
    return given_only({name: found[name] for name in found if name not in values})


def _is_part_of_a_chain(span: StoredSpan, metadata: Mapping[str, Any]) -> bool:
    is_step = any(str(tag).startswith("seq:step:") for tag in items(metadata.get("tags")))
    is_graph = "langgraph_node" in metadata or "ls_integration" in metadata
    return is_step or is_graph or _PART_OF_A_CHAIN.fullmatch(span.name) is not None


def _output(values: Mapping[str, Any]) -> object:
    """Return a tool's output as it was written, unless it is one of LangChain's objects."""
    output = values.get("output")
    parsed = fields(parse_json(output))
    return parsed if not {"tool_call_id", "lc", "goto"}.isdisjoint(parsed) else output


def _keywords(given: object) -> object:
    """Return the arguments that `@observe` recorded, where all of them have names."""
    call = fields(parse_json(given))
    return call["kwargs"] if set(call) == {"args", "kwargs"} and not call["args"] else given


def _generation(values: Mapping[str, Any], metadata: Mapping[str, Any]) -> Values:
    given, returned = _input(json_or_text(values.get("input"))), json_or_text(values.get("output"))
    is_text = not any(
        "role" in fields(each) or is_item(each) for each in items(returned) or [returned]
    )
    reply = values.get("output") if is_text else returned  # JSON in a reply keeps its spacing.
    if "ls_provider" in metadata or "additional_kwargs" in fields(returned):
        request = as_request(given)
        if messages := [_for_langchain(message) for message in items(request.get("messages"))]:
            given = given if isinstance(given, str) else {**request, "messages": messages}
        reply = _for_langchain(reply)
    settings = _settings(fields(parse_json(values.get("model.parameters"))))
    settings |= {
        key: metadata[key] for key in ("response_format", "text_format") if key in metadata
    }
    outputs = items(returned) or [returned]
    is_stream = metadata.get("object") == "response"
    is_responses = is_stream or any(map(is_item, outputs))
    if is_responses and "model" not in fields(given):
        request = dict(as_request(given))
        request["input"] = request.pop("messages", request.get("input"))
        if is_stream:  # Its metadata hold the response, which repeats the request's links.
            request |= {key: metadata.get(key) for key in ("previous_response_id", "conversation")}
        found = from_model(request, reply, settings, "responses")
        found[names.RESPONSE_ID] = metadata.get("id") if is_stream else None
        found.setdefault(GAP, None if is_stream else HISTORY_UNKNOWN)
    else:
        found = from_model(given, reply, settings)
        blocks = map(fields, items(fields(returned).get("content")))
        if any("annotations" in block or "call_id" in block for block in blocks):
            found[names.API] = "responses"  # LangChain keeps that API's items as blocks.
    if "@@@langfuseMedia:" in (text(values.get("input")) or ""):
        found[GAP] = MEDIA_ELSEWHERE
    found[names.PROVIDER] = metadata.get("ls_provider")
    found.setdefault(names.REQUEST_MODEL, metadata.get("ls_model_name"))
    if reason := text(metadata.get("finish_reason")):
        found.setdefault(names.FINISH_REASONS, [reason])
    found[names.REQUEST_MODEL] = found[names.REQUEST_MODEL] or values.get("model.name")
    return found


def _input(given: object) -> object:
    """Return the request in an input: a decorated function's arguments, or a list of messages."""
    if set(call := fields(given)) == {"args", "kwargs"}:
        keywords, arguments = fields(call["kwargs"]), items(call["args"])
        if any(name in keywords for name in ("messages", "input", "contents")):
            return keywords
        chats = [value for value in (*arguments, *keywords.values()) if chat.is_chat(value)]
        texts = [value for value in (*arguments, *keywords.values()) if isinstance(value, str)]
        if len(chats) == 1:
            return {**keywords, **as_request(chats[0])}
        return texts[0] if len(texts) == 1 else None
    # LangChain's handler lists the tools' definitions as messages.
    tools = [message["content"] for message in items(given) if _is_definition(fields(message))]
    if not tools:
        return given
    messages = [message for message in items(given) if not _is_definition(fields(message))]
    return {"messages": messages, "tools": tools}


def _for_langchain(raw: object) -> object:
    """Return a message of LangChain's handler with the type that shows it to be LangChain's."""
    message = fields(raw)
    is_openai = any("function" in fields(call) for call in items(message.get("tool_calls")))
    return {"type": "chat", **message} if "role" in message and not is_openai else raw


def _is_definition(message: Mapping[str, Any]) -> bool:
    is_bare = set(message) == {"role", "content"} and message["role"] == "tool"
    return is_bare and isinstance(message["content"], dict)


def _settings(recorded: Mapping[str, Any]) -> Values:
    """Return the parameters that were sent. An export may hold their values as text."""
    settings = {
        name: value if (parsed := parse_json(value)) is None else parsed
        for name, value in recorded.items()
        if value not in ("Infinity", "inf", None) and name != "service_tier"
    }
    if "max_output_tokens" in settings:
        settings["max_completion_tokens"] = settings.pop("max_output_tokens")
    defaults = _ALWAYS_RECORDED if _ALWAYS_RECORDED.issubset(settings) else ()
    return {
        name: value
        for name, value in settings.items()
        if name not in defaults or value != DEFAULT_PARAMETERS[name]
    }


def _billing(values: Mapping[str, Any]) -> Values:
    costs = fields(parse_json(values.get("cost_details")))
    amounts = [amount for amount in costs.values() if isinstance(amount, (int, float))]
    tier = fields(parse_json(values.get("model.parameters"))).get("service_tier")
    return given_only(
        {
            names.RESPONSE_MODEL: values.get("model.name"),
            names.SERVICE_TIER: parse_tier(tier),
            # A call that failed is given a cost of 0.
            names.STATED_COST: costs.get("total", sum(amounts)) or None,
            **_usage(fields(parse_json(values.get("usage_details")))),
        }
    )


def _usage(counts: Mapping[str, Any]) -> Values:
    """Return the attributes for a provider's usage, or for Langfuse's disjoint counts."""
    if "input" not in counts and "output" not in counts:
        return usage_attributes(parse_usage(counts))
    rest = {side: count(counts.get(side)) or 0 for side in ("input", "output")}
    parts: dict[str, Counter[str]] = {"input": Counter(), "output": Counter()}
    added: Counter[str] = Counter()
    has_other_units = False
    for name in counts.keys() - {*rest, "total"}:
        number = count(counts[name]) or 0
        side = "input" if "input" in name else "output" if "output" in name else None
        if side is None:
            has_other_units = True
            continue
        # Priority tokens are the exception: the other counts still include them.
        added[side] += 0 if "priority" in name else number
        for word, part in _PARTS.items():
            if re.search(word, name):
                parts[side][part] += number
    total = None if has_other_units else count(counts.get("total"))
    if total == sum(rest.values()) and added["input"] <= rest["input"]:
        added.clear()  # Older SDKs counted each part in its whole too.
    if not any(rest.values()) and not added.total():
        return {}
    found = {f"{side}_tokens": rest[side] + added[side] for side in rest if side in counts}
    found |= {"total_tokens": total or 0}
    return from_counts(found | {f"{side}_token_details": dict(parts[side]) for side in parts})


def _first_chunk(span: StoredSpan, values: Mapping[str, Any]) -> Values:
    if span.start_ns and (written := text(values.get("completion_start_time"))):
        with suppress(ValueError, OverflowError):
            time = datetime.fromisoformat(written.strip('"'))
            if time.tzinfo and (wait_s := time.timestamp() - span.start_ns / 1e9) >= 0:
                return {names.TIME_TO_FIRST_CHUNK: wait_s}
    return {}


LANGFUSE = Dialect(
    name="Langfuse",
    recognises=lambda span: not span.attributes.keys().isdisjoint(_MARKS),
    translate=_translate,
    content_setting="give each generation its messages as `input` and its reply as `output`, "
    "and export observations with both",
)
