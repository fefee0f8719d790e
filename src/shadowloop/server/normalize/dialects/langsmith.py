"""The spans of the LangSmith SDK's OpenTelemetry export, which it calls runs."""

import re
from collections.abc import Mapping
from typing import Any

from shadowloop.formats import chat
from shadowloop.formats.values import fields, items, parse_json, text
from shadowloop.records import attributes as names
from shadowloop.records.messages import Api
from shadowloop.server.normalize.dialects.base import FRAGMENT, GAP, Dialect, Values, json_or_text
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

_KIND = "langsmith.span.kind"
_ERROR_TYPE = re.compile(r"[\w.]+(?=\()")
_HANDOVER = "ParentCommand"  # LangGraph raises it to pass control to another agent.
_CLAUDE_TURN = "claude.assistant.turn"
_SETTINGS = {"ls_temperature": "temperature", "ls_max_tokens": "max_tokens", "ls_stop": "stop"}
# Among LangChain's metadata, these are the model's settings. The rest are the application's.
_INVOCATION = chat.ALLOWED_PARAMETERS | chat.EXTRAS | chat.HIDDEN_CONTEXT_PARAMETERS


def _translate(span: StoredSpan) -> Values:
    values, metadata = span.attributes, under(span, "langsmith.metadata.")
    kind = str(values[_KIND]).lower()
    given, returned = (
        json_or_text(values.get(f"gen_ai.{key}")) for key in ("prompt", "completion")
    )
    if set(fields(returned)) in ({"output"}, {"outputs"}):
        [returned] = returned.values()

    is_root = span.parent_id is None and kind != "llm"
    found = from_metadata(span, metadata, span.name if is_root else None)
    revision = None if "service.version" in span.resource else metadata.get("revision_id")
    found[names.AGENT_VERSION] = revision
    found = {name: found[name] for name in found if name not in values}
    if kind == "llm":
        found |= _model(span, given, returned, metadata)
        # Until it kept the message's id, the Claude Agent SDK's wrapper made a run of each block.
        reply = returned or parse_json(values.get("langfuse.observation.output"))
        if span.name == _CLAUDE_TURN and "id" not in fields(reply):
            found[FRAGMENT] = "block"
    elif kind == "tool":
        name = text(values.get(names.TOOL_NAME)) or span.name
        result = None if span.failed and not returned else returned
        found |= given_only(from_tool(name, given, result, metadata))
    elif kind == "embedding":
        found |= {names.OPERATION: "embeddings"} | _usage(returned, metadata)
    elif kind == "chain":
        found |= given_only(from_chain(span.name, metadata))
    found = given_only(found | _outcome(span, metadata))
    # The SDK calls a prompt template a chat, and a retriever an embedding.
    is_agent = values.get(names.OPERATION) == "invoke_agent"
    return found if is_agent else {names.OPERATION: None} | found


def _model(
    span: StoredSpan, given: object, returned: object, metadata: Mapping[str, Any]
) -> Values:
    provider = text(metadata.get("ls_provider"))
    request = dict(fields(given))
    api: Api | None = None
    gap = None
    if "model" not in request:  # It is LangChain's, or holds a decorated function's arguments.
        chats = [value for value in request.values() if chat.is_chat(value)]
        if len(chats) == 1 and "messages" not in request:
            request = {"messages": chats[0], "tools": request.get("tools")}
    elif provider == "anthropic":
        api, messages = "anthropic", items(request.get("messages"))
        if messages and fields(messages[0]).get("role") == "system":  # The wrapper moved it.
            request |= {"system": messages[0].get("content"), "messages": messages[1:]}
    elif provider == "google" and "messages" in request:
        request, gap = _from_gemini_wrapper(request)

    settings = {} if "model" in request else _settings(span, metadata)
    found = from_model(request, returned, settings, api)
    found.setdefault(GAP, gap)
    found.setdefault(names.REQUEST_MODEL, metadata.get("ls_model_name"))
    return _usage(returned, metadata) | found | {names.PROVIDER: provider}


def _from_gemini_wrapper(request: Mapping[str, Any]) -> tuple[Values, str | None]:
    """Return the request of `wrap_gemini` and its gap. It keeps only plain texts as they were."""
    turns = [fields(message) for message in items(request["messages"])]
    contents = [
        {
            "role": "model" if turn.get("role") == "assistant" else "user",
            "parts": [{"text": text(turn.get("content")) or ""}],
        }
        for turn in turns
    ]
    is_whole = all(text(turn.get("content")) for turn in turns)
    sent = {"model": request["model"], "config": request.get("config"), "contents": contents}
    return sent, None if is_whole else "LangSmith's wrap_gemini rewrote the calls or the images"


def _settings(span: StoredSpan, metadata: Mapping[str, Any]) -> Values:
    """Return the settings that LangChain records apart from the messages."""
    invoked = {name: json_or_text(metadata[name]) for name in metadata if name in _INVOCATION}
    invoked = invoked if "_type" in metadata else {}
    invoked |= given_only(dict(fields(parse_json(metadata.get("ls_invocation_params")))))
    summary = {name: json_or_text(metadata.get(key)) for key, name in _SETTINGS.items()}
    if "max_completion_tokens" in invoked:
        del summary["max_tokens"]
    tools = invoked.get("tools") or parse_json(span.attributes.get(names.TOOL_DEFINITIONS))
    invoked = {name: invoked[name] for name in invoked if name in _INVOCATION}
    return given_only(summary | invoked | {"tools": tools})


def _usage(returned: object, metadata: Mapping[str, Any]) -> Values:
    counts = parse_json(metadata.get("usage_metadata")) or fields(returned).get("usage_metadata")
    return from_counts(fields(counts))


def _outcome(span: StoredSpan, metadata: Mapping[str, Any]) -> Values:
    """Return the type of a run's error, which the SDK records only inside its message."""
    if metadata.get("ls_run_status") == "interrupted":
        return {names.STATUS: "paused"}
    messages = (text(event.values.get("exception.message")) for event in span.events)
    raised = _ERROR_TYPE.match(next(filter(None, messages), span.status_message))
    if not span.failed or not raised:
        return {}
    return {names.STATUS: "ok"} if raised[0] == _HANDOVER else {names.ERROR_TYPE: raised[0]}


LANGSMITH = Dialect(
    name="LangSmith",
    recognises=lambda span: _KIND in span.attributes,
    translate=_translate,
    content_setting="unset LANGSMITH_HIDE_INPUTS and LANGSMITH_HIDE_OUTPUTS, "
    "and pass each llm run its messages",
)
