"""OpenInference, the conventions of Arize Phoenix's instrumentation.

The general dialect comes first. Then follow its refinements for AutoGen, BeeAI, LangChain,
LlamaIndex and the OpenAI Agents SDK.
"""

import ast
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from shadowloop.formats import apis, chat, genai, hosted, langchain, responses
from shadowloop.formats.values import fields, items, parse_json, text
from shadowloop.records import attributes as names
from shadowloop.records.messages import Api
from shadowloop.server.normalize.dialects import billing
from shadowloop.server.normalize.dialects.base import (
    FRAGMENT,
    GAP,
    GUESSED_AGENT,
    IMPLIED_AGENT,
    UNDEFINED_TOOLS,
    UNTIMED,
    Dialect,
    Values,
    chat_call,
    from_call,
    from_chat,
    from_request,
    parse_with_bytes,
    unflatten,
)
from shadowloop.server.normalize.dialects.foreign import (
    from_response,
    from_response_with_request,
    from_responses_request,
)
from shadowloop.server.normalize.dialects.traced import from_chain
from shadowloop.server.normalize.spans import StoredSpan

_KIND = "openinference.span.kind"
_HIDDEN = "__REDACTED__"

_BLOCK_TYPES = {"image": "image_url", "reasoning": "thinking"}
_CONVERSE_SETTINGS = ("maxTokens", "temperature", "topP", "stopSequences")
_REQUEST = (
    *(names.API, names.PARAMETERS, names.EXTRAS, names.UNRECORDED, names.PREVIOUS_RESPONSE),
    *(names.SYSTEM_INSTRUCTIONS, names.INPUT_MESSAGES, names.TOOL_DEFINITIONS),
)
_SEVERAL_CALLS = "the client called the tools itself, so the span covers several model calls"

_BEEAI_EVENT = re.compile(r"(agent|backend|tool)\.(?:.+\.)?([^.]+)\.(\w+)-\d+")
_LANGCHAIN_PART = re.compile(r"^(?:Runnable|LangGraph$|AgentExecutor$)|(?:Parser|Template)$")
_LLAMA_INDEX_METHOD = re.compile(
    r"\w*(?:Tool\.a?call|Agent(?:Workflow)?\.run)"
    r"|[A-Z]\w*\.(?:_prepare\w+|a?(?:stream|(?:stream_)?(?:chat|complete|(?:structured_)?predict)))"
)
# The flattened messages hold these blocks of a message, or else the model does not need them.
_FLATTENED = (
    "text",
    "image_url",
    "function_call",
    "tool_use",
    "tool_call",
    "reasoning",
    "thinking",
)


def _translate(span: StoredSpan) -> Values:
    values = span.attributes
    kind = values[_KIND]
    if kind == "LLM":
        is_image = span.name == "ImagesResponse" or "output.images.0.image.url" in values
        found = _model(values) | _from_native_call(span)
        return found | ({names.OPERATION: "image_generation"} if is_image else {})
    if kind == "EMBEDDING":
        return {
            names.OPERATION: "embeddings",
            names.PROVIDER: values.get("llm.provider") or values.get("llm.system"),
            names.REQUEST_MODEL: values.get("embedding.model_name"),
            names.INPUT_TOKENS: values.get("llm.token_count.prompt"),
        }
    # Under LangChain, whatever has "agent" in its name is of kind AGENT.
    if kind == "TOOL" or (kind == "AGENT" and "tool.name" in values):
        return {
            names.OPERATION: "execute_tool",
            names.TOOL_NAME: values.get("tool.name", span.name),
            names.TOOL_CALL_ID: values.get("tool.id"),
            names.TOOL_ARGUMENTS: _arguments(_unless_hidden(values.get("input.value"))),
            names.TOOL_RESULT: _unless_hidden(values.get("output.value")),
        }
    # LangGraph's node named "agent" is marked as one, but is a single step of its graph.
    if kind == "AGENT" and "langgraph_node" not in _metadata(values):
        name = values.get("agent.name") or values.get("graph.node.id") or span.name
        return {names.OPERATION: "invoke_agent", names.AGENT_NAME: name}
    return {}


def _model(values: Mapping[str, Any]) -> Values:
    settings = fields(parse_json(values.get("llm.invocation_parameters")))
    output = parse_json(values.get("output.value")) if "output.mime_type" in values else None
    reply = chat.parse_response(output)
    finish_reason = values.get("llm.finish_reason") or reply.finish_reason
    return {
        names.OPERATION: "chat",
        names.PROVIDER: values.get("llm.provider") or values.get("llm.system"),
        names.REQUEST_MODEL: settings.get("model") or values.get("llm.model_name"),
        names.RESPONSE_MODEL: values.get("llm.model_name"),
        names.RESPONSE_ID: reply.id,
        names.NODE: _metadata(values).get("langgraph_node"),
        names.FINISH_REASONS: [finish_reason],
        names.INPUT_TOKENS: values.get("llm.token_count.prompt"),
        names.OUTPUT_TOKENS: values.get("llm.token_count.completion"),
        names.CACHE_READ_TOKENS: values.get("llm.token_count.prompt_details.cache_read"),
        names.CACHE_WRITE_TOKENS: values.get("llm.token_count.prompt_details.cache_write"),
        names.REASONING_TOKENS: values.get("llm.token_count.completion_details.reasoning"),
        **billing.from_reported(apis.usage_in(output)),
        names.OUTPUT_MESSAGES: _join_messages(_messages(values, "llm.output_messages")),
        names.TOOL_DEFINITIONS: chat.parse_tools(
            [parse_json(tool.get("tool.json_schema")) for tool in unflatten(values, "llm.tools")]
            or settings.get("tools")
        ),
        **_request(values, settings),
        # The flattened reply leaves out most of what hosted tools did.
        **(from_response(fields(output)) if responses.is_response(output) else {}),
    }


def _request(values: Mapping[str, Any], settings: Mapping[str, Any]) -> Values:
    """Return the request's attributes, from its JSON where the span has that.

    The flattened messages leave out files and audio, and do not show that they were cut.
    """
    flattened = {
        names.INPUT_MESSAGES: _messages(values, "llm.input_messages"),
        **from_request(settings),
    }
    sent = text(values.get("input.value")) or ""
    if not flattened[names.INPUT_MESSAGES] or not sent.startswith("{"):
        return flattened
    request = fields(parse_json(sent))
    if not request:
        return (
            {names.INPUT_MESSAGES: sent}
            if values.get("input.mime_type") == "application/json"
            else flattened
        )
    if values.get("llm.system") != "openai" or "model" not in request:
        return flattened
    if "input" not in request:
        return {
            names.INPUT_MESSAGES: from_chat(items(request.get("messages"))),
            **from_request(request),
        }
    return from_responses_request(request)


def _from_native_call(span: StoredSpan) -> Values:
    """Return the request and the reply of a client of Anthropic, Gemini or Bedrock, as they were.

    The flattened messages lack cache marks, signatures, and whether a tool failed.
    """
    values = span.attributes
    provider = values.get("llm.provider") or values.get("llm.system")
    is_converse = span.name.startswith("bedrock.converse")
    if provider not in ("anthropic", "google", "aws") and not is_converse:
        return {}
    sent = parse_with_bytes(values.get("input.value"))
    output = parse_with_bytes(values.get("output.value"))
    api: Api
    if is_converse:
        api, sent = "bedrock", _converse_request(values, sent)
    elif "contents" in fields(sent):
        api = "gemini"
    elif "max_tokens" in fields(sent) and chat.is_chat(sent.get("messages")):
        api = "anthropic" if provider == "anthropic" or "anthropic_version" in sent else "chat"
    else:
        return {}
    call = from_call(sent, output, api)
    # What the user has hidden from the flattened messages is not read from elsewhere.
    is_whole = names.INPUT_MESSAGES in call and _messages(values, "llm.input_messages")
    found = {name: call[name] for name in (_REQUEST if is_whole else _REQUEST[:3]) if name in call}
    if _messages(values, "llm.output_messages") and apis.CODECS[api].is_response(output):
        replied = (names.OUTPUT_MESSAGES, names.RESPONSE_ID, names.FINISH_REASONS)
        found |= {name: call[name] for name in replied if name in call}
    if history := items(fields(output).get("automatic_function_calling_history")):
        found[GAP] = _SEVERAL_CALLS
        turns = from_call({"contents": history}, None, api).get(names.INPUT_MESSAGES, [])
        added = turns[len(call.get(names.INPUT_MESSAGES, ())) :]
        if replies := found.get(names.OUTPUT_MESSAGES):  # They read as a hosted tool's calls do.
            found[names.OUTPUT_MESSAGES] = _join_messages([*added, *replies])
    if is_converse and any(values.get(name) for name in values if "details.cache_" in name):
        # Those of the system prompt and the tools are not recorded.
        found[names.EXTRAS] = {"cachePoint": None, **found[names.EXTRAS]}
    return found


def _converse_request(values: Mapping[str, Any], messages: object) -> Values:
    """Return a Converse request, of which the span has each part in a different place."""
    settings = dict(fields(parse_json(values.get("llm.invocation_parameters"))))
    inference = {name: settings.pop(name) for name in _CONVERSE_SETTINGS if name in settings}
    own = fields(settings.pop("additionalModelRequestFields", None))
    flattened = _messages(values, "llm.input_messages") or ()
    system = [part for sent in flattened if sent["role"] == "system" for part in sent["parts"]]
    tools = [parse_json(tool.get("tool.json_schema")) for tool in unflatten(values, "llm.tools")]
    return {
        "modelId": values.get("llm.model_name"),
        "system": [{"text": part["content"]} for part in system if "content" in part],
        "messages": messages if chat.is_chat(messages) else (),
        "inferenceConfig": inference,
        "toolConfig": {"tools": tools},
        "additionalModelRequestFields": {**settings, **own},
    }


def _metadata(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a span's metadata, which Phoenix exports as an attribute for each key."""
    return fields(parse_json(values.get("metadata"))) or {
        name.removeprefix("metadata."): value
        for name, value in values.items()
        if name.startswith("metadata.")
    }


def _messages(values: Mapping[str, Any], prefix: str) -> list[Values] | None:
    flat = unflatten(values, prefix)
    if any(_HIDDEN in message.values() for message in flat):
        return None
    return from_chat(message for item in flat for message in _results(item) or [_message(item)])


def _results(flat: Values) -> list[Values]:
    """Return the tool results in a message. AutoGen puts those of one step in one message."""
    listed = (fields(parse_json(item.get(""))) for item in unflatten(flat, "function"))
    return [{**item, "role": "tool", "tool_call_id": item.get("call_id")} for item in listed]


def _join_messages(output: list[Values] | None) -> list[Values] | None:
    """Join the messages of a reply. Each item of a Responses API reply is listed separately."""
    parts = [part for message in output or () for part in message["parts"]]
    return [{"role": "assistant", "parts": parts}] if output else None


def _message(flat: Values) -> Values:
    blocks = [
        {
            "type": _BLOCK_TYPES.get(kind, kind),
            "text": part.get("message_content.text"),
            "thinking": part.get("message_content.text"),
            "signature": part.get("message_content.signature"),
            "image_url": part.get("message_content.image.image.url"),
        }
        for part in unflatten(flat, "message.contents")
        # The calls are among the blocks too.
        if (kind := text(part.get("message_content.type")) or _untyped(part)) != "tool_use"
        and part.get("message_content.text") != ""
    ]
    calls = [
        chat_call(
            call.get("tool_call.id"),
            call.get("tool_call.function.name"),
            call.get("tool_call.function.arguments"),
        )
        for call in unflatten(flat, "message.tool_calls")
    ]
    role = "assistant" if flat.get("message.role") == "model" else flat.get("message.role")
    return {
        "role": "tool" if role == "user" and flat.get("message.tool_call_id") else role,
        "name": flat.get("message.name"),
        "content": blocks or flat.get("message.content"),
        "tool_calls": calls,
        "tool_call_id": flat.get("message.tool_call_id"),
    }


def _untyped(part: Values) -> str:
    """Return the type of a part that has none, as in the spans of Vertex AI's client."""
    return "text" if "message_content.text" in part else ""


def _unless_hidden(value: object) -> object:
    return None if value == _HIDDEN else value


def _arguments(given: object) -> object:
    """Return a tool's arguments.

    CrewAI records its own inputs, with the model's arguments printed inside one of them.
    """
    calling = text(fields(parse_json(given)).get("calling")) or ""
    if not calling.startswith("tool_name="):
        return given
    try:
        return ast.literal_eval(calling.partition(" arguments=")[2])
    except (SyntaxError, ValueError):
        return calling


OPENINFERENCE = Dialect(
    name="OpenInference",
    recognises=lambda span: _KIND in span.attributes,
    translate=_translate,
    content_setting="unset the OPENINFERENCE_HIDE_* variables",
)


def _for_framework(
    name: str,
    package: str,
    refine: Callable[[StoredSpan, Values], Values],
    resembles: Callable[[StoredSpan], object],
) -> Dialect:
    """Return a framework's dialect.

    Args:
        refine: Returns what to lay over the general translation.
        resembles: Returns whether a span without its scope, as from Phoenix, is the framework's.
    """
    scope = f"openinference.instrumentation.{package}"

    def recognises(span: StoredSpan) -> bool:
        if _KIND not in span.attributes:
            return False
        is_lost = not span.scope or span.scope.startswith("mlflow.")
        return bool(resembles(span)) if is_lost else span.scope == scope

    def translate(span: StoredSpan) -> Values:
        found = _translate(span)
        return found | refine(span, found)

    return Dialect(
        name=f"OpenInference for {name}",
        recognises=recognises,
        translate=translate,
        content_setting=OPENINFERENCE.content_setting,
    )


def _refine_autogen(span: StoredSpan, found: Values) -> Values:
    """Mark the tools as unknown where there are none, since AutoGen's spans leave them out."""
    if found.get(names.OPERATION) == "chat" and not found.get(names.TOOL_DEFINITIONS):
        return UNDEFINED_TOOLS
    return {}


AUTOGEN = _for_framework(
    "AutoGen",
    "autogen_agentchat",
    _refine_autogen,
    lambda span: re.fullmatch(r"\w+ChatCompletionClient\.create\w*", span.name),
)


def _refine_beeai(span: StoredSpan, found: Values) -> Values:
    """Read the versions that make a span of every event, and end them all with the run."""
    values = span.attributes
    if not (named := _BEEAI_EVENT.fullmatch(span.name)):
        return {names.AGENT_NAME: values["source"]} if _is_beeai_root(span) else {}
    emitter, subject, event = named.groups()
    if emitter == "agent" or event not in ("start", "success", "error"):
        return dict.fromkeys((names.OPERATION, names.AGENT_NAME))
    refined: Values = {FRAGMENT: "start" if event == "start" else "end", UNTIMED: True}
    if event == "error":
        refined[names.ERROR_TYPE] = values.get("exception.type") or "error"
    if emitter == "tool":
        refined[names.TOOL_NAME] = values.get("tool.name") or subject
        refined[names.TOOL_ARGUMENTS] = found.get(names.TOOL_ARGUMENTS) or values.get(
            "tool.parameters"
        )
    return refined


def _is_beeai_root(span: StoredSpan) -> bool:
    return span.name == "beeai-framework-main" and "source" in span.attributes


BEEAI = _for_framework(
    "BeeAI",
    "beeai",
    _refine_beeai,
    lambda span: _BEEAI_EVENT.fullmatch(span.name) or _is_beeai_root(span),
)


def _refine_langchain(span: StoredSpan, found: Values) -> Values:
    metadata = _metadata(span.attributes)
    shared = {
        names.CONVERSATION: span.attributes.get("session.id") or metadata.get("thread_id"),
        names.AGENT_NAME: metadata.get("lc_agent_name"),
    }
    if found.get(names.OPERATION) == "chat":
        return shared | _langchain_model(span.attributes, found)
    if found.get(names.OPERATION) == "execute_tool":
        return shared | _langchain_tool(found, metadata)
    if graph := from_chain(span.name, metadata):
        return shared | graph
    return GUESSED_AGENT if found.get(names.OPERATION) == "invoke_agent" else {}


def _resembles_langchain(span: StoredSpan) -> bool:
    output = text(span.attributes.get("output.value")) or ""
    return (
        any(key.startswith(("ls_", "lc_", "langgraph_")) for key in _metadata(span.attributes))
        or output.startswith(('{"generations"', '{"type": "tool", "data"'))
        or _LANGCHAIN_PART.search(span.name) is not None
    )


def _langchain_model(values: Mapping[str, Any], found: Values) -> Values:
    generations = items(fields(parse_json(values.get("output.value"))).get("generations"))
    first = next((item for choices in generations for item in items(choices)), None)
    reply = fields(fields(fields(first).get("message")).get("kwargs"))
    for message in items(found.get(names.INPUT_MESSAGES)):
        if message["role"] == "tool":
            message.pop("name", None)  # kept by LangChain, but not sent
    usage = langchain.parse_usage(reply)
    refined = {
        **billing.from_reported(usage),
        names.RESPONSE_ID: fields(reply.get("response_metadata")).get("id"),
        names.UNRECORDED: [*items(found.get(names.UNRECORDED)), *sorted(set(_lost_blocks(values)))],
    }
    blocks = items(reply.get("content"))
    if calls := [item for item in blocks if text(fields(item).get("type")) in hosted.HOSTED_TOOLS]:
        [merged] = map(genai.dump_message, responses.parse_input(calls))
        for message_out in items(found.get(names.OUTPUT_MESSAGES)):
            merged["parts"] += [
                part for part in message_out["parts"] if part["type"] in ("text", "tool_call")
            ]
        refined[names.OUTPUT_MESSAGES] = [merged]
    return refined


def _lost_blocks(values: Mapping[str, Any]) -> Iterator[str]:
    """Yield a description of each part of the prompt that the flattened messages lack."""
    for prompt in items(fields(parse_json(values.get("input.value"))).get("messages")):
        for message in items(prompt):
            for block in items(fields(fields(message).get("kwargs")).get("content")):
                if (kind := fields(block).get("type", "text")) not in _FLATTENED:
                    yield f"a part of type {kind}"


def _langchain_tool(found: Values, metadata: Mapping[str, Any]) -> Values:
    """Unwrap a tool's output, which is the whole message that answers the model."""
    output = fields(parse_json(found.get(names.TOOL_RESULT)))
    answer = fields(output.get("data")) if output.get("type") == "tool" else {}
    return {
        names.TOOL_CALL_ID: answer.get("tool_call_id") or metadata.get("lc_tool_call_id"),
        names.TOOL_RESULT: answer.get("content", found.get(names.TOOL_RESULT)),
        names.ERROR_TYPE: "tool_error" if answer.get("status") == "error" else None,
    }


LANGCHAIN = _for_framework("LangChain", "langchain", _refine_langchain, _resembles_langchain)


def _refine_llama_index(span: StoredSpan, found: Values) -> Values:
    owner, _, method = span.name.rpartition(".")
    if found.get(names.OPERATION) == "chat":
        return _llama_index_model(span, method, found)
    if found.get(names.OPERATION) == "execute_tool":
        return _llama_index_tool(found)
    return IMPLIED_AGENT if method == "run" and owner.endswith(("Agent", "AgentWorkflow")) else {}


def _llama_index_model(span: StoredSpan, method: str, found: Values) -> Values:
    """Drop the spans of methods that only prepare a request, which are of kind LLM too."""
    if not method.endswith(("chat", "complete")) and not found.get(names.OUTPUT_MESSAGES):
        return {names.OPERATION: None}
    # The span of a stream is dated to when the stream was made, before the request went out.
    return {UNTIMED: any(event.time_ns > (span.end_ns or 0) for event in span.events)}


def _llama_index_tool(found: Values) -> Values:
    given = fields(parse_json(found.get(names.TOOL_ARGUMENTS)))
    output = fields(parse_json(found.get(names.TOOL_RESULT)))
    refined: Values = {names.TOOL_ARGUMENTS: given["kwargs"]} if set(given) == {"kwargs"} else {}
    if "raw_output" in output:
        texts = (text(fields(block).get("text")) for block in items(output.get("blocks")))
        refined[names.TOOL_RESULT] = output.get("content") or "\n".join(filter(None, texts))
        refined[names.ERROR_TYPE] = "tool_error" if output.get("is_error") else None
    return refined


LLAMA_INDEX = _for_framework(
    "LlamaIndex",
    "llama_index",
    _refine_llama_index,
    lambda span: _LLAMA_INDEX_METHOD.fullmatch(span.name),
)


def _refine_openai_agents(span: StoredSpan, found: Values) -> Values:
    values = span.attributes
    if found.get(names.OPERATION) == "invoke_agent":
        # The span of the whole trace is of kind AGENT too, but only holds the agents.
        is_agent = "agent.name" in values or "graph.node.id" in values
        return {} if is_agent else {names.OPERATION: None, names.AGENT_NAME: None}
    if found.get(names.OPERATION) != "chat":
        return {}
    sent = _unless_hidden(values.get("input.value"))
    if values.get("input.mime_type") == "application/json":
        sent = parse_json(sent)
    if not found.get(names.INPUT_MESSAGES) and not isinstance(sent, str):
        sent = None  # the user hid the messages
    response = parse_json(values.get("output.value"))
    if responses.is_response(response):
        return from_response_with_request(response, sent)
    tools = {} if found.get(names.TOOL_DEFINITIONS) else UNDEFINED_TOOLS
    return tools | {names.INPUT_MESSAGES: from_chat(items(sent))}


OPENAI_AGENTS = _for_framework(
    "the OpenAI Agents SDK",
    "openai_agents",
    _refine_openai_agents,
    lambda span: span.name in ("response", "generation", "Agent workflow"),
)
