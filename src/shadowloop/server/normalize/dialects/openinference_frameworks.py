"""What LangChain, LlamaIndex, AutoGen and the Agents SDK add to OpenInference's spans."""

from collections.abc import Iterator, Mapping
from typing import Any

from shadowloop.formats import genai, hosted, responses
from shadowloop.formats.values import fields, items, parse_json, text
from shadowloop.records import attributes as names
from shadowloop.server.normalize.dialects import openinference
from shadowloop.server.normalize.dialects.base import (
    IMPLIED_AGENT,
    UNDEFINED_TOOLS,
    UNTIMED,
    Values,
    from_chat,
)
from shadowloop.server.normalize.dialects.foreign import from_echo
from shadowloop.server.normalize.spans import StoredSpan


def _refine_autogen(span: StoredSpan, found: Values) -> Values:
    """It leaves out the tools that an agent offers, so their absence proves nothing."""
    if found.get(names.OPERATION) == "chat" and not found.get(names.TOOL_DEFINITIONS):
        return UNDEFINED_TOOLS
    return {}


AUTOGEN = openinference.for_framework("AutoGen", "autogen_agentchat", _refine_autogen)


_UNNAMED_GRAPH = "LangGraph"
_GRAPHS = ("langgraph", "langchain_create_agent")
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


def _refine_langchain(span: StoredSpan, found: Values) -> Values:
    metadata = fields(parse_json(span.attributes.get("metadata")))
    shared = {
        names.CONVERSATION: span.attributes.get("session.id") or metadata.get("thread_id"),
        names.AGENT_NAME: metadata.get("lc_agent_name"),
    }
    if found.get(names.OPERATION) == "chat":
        return shared | _langchain_model(span.attributes, found)
    if found.get(names.OPERATION) == "execute_tool":
        return shared | _langchain_tool(found, metadata)
    if span.name == metadata.get("lc_agent_name") and "langgraph_node" in metadata:
        return shared | {names.OPERATION: "invoke_agent"}  # a sub-agent
    is_outermost = "langgraph_node" not in metadata and metadata.get("ls_integration") in _GRAPHS
    if is_outermost or span.name == _UNNAMED_GRAPH:
        name = None if span.name == _UNNAMED_GRAPH else span.name
        return shared | IMPLIED_AGENT | {names.AGENT_NAME: name}
    return {}


def _langchain_model(values: Mapping[str, Any], found: Values) -> Values:
    generations = items(fields(parse_json(values.get("output.value"))).get("generations"))
    first = next((each for choices in generations for each in items(choices)), None)
    reply = fields(fields(fields(first).get("message")).get("kwargs"))
    for message in items(found.get(names.INPUT_MESSAGES)):
        if message["role"] == "tool":
            message.pop("name", None)  # kept by LangChain, but not sent
    refined = {
        names.RESPONSE_ID: fields(reply.get("response_metadata")).get("id"),
        names.UNRECORDED: [*items(found.get(names.UNRECORDED)), *sorted(set(_lost_blocks(values)))],
    }
    blocks = items(reply.get("content"))
    if calls := [each for each in blocks if text(fields(each).get("type")) in hosted.HOSTED_TOOLS]:
        [made] = map(genai.dump_message, responses.parse_input(calls))
        for said in items(found.get(names.OUTPUT_MESSAGES)):
            made["parts"] += [
                part for part in said["parts"] if part["type"] in ("text", "tool_call")
            ]
        refined[names.OUTPUT_MESSAGES] = [made]
    return refined


def _lost_blocks(values: Mapping[str, Any]) -> Iterator[str]:
    for prompt in items(fields(parse_json(values.get("input.value"))).get("messages")):
        for message in items(prompt):
            for block in items(fields(fields(message).get("kwargs")).get("content")):
                if (kind := fields(block).get("type", "text")) not in _FLATTENED:
                    yield f"a part of type {kind}"


def _langchain_tool(found: Values, metadata: Mapping[str, Any]) -> Values:
    """The output is the whole message that answers the model."""
    output = fields(parse_json(found.get(names.TOOL_RESULT)))
    answer = fields(output.get("data")) if output.get("type") == "tool" else {}
    return {
        names.TOOL_CALL_ID: answer.get("tool_call_id") or metadata.get("lc_tool_call_id"),
        names.TOOL_RESULT: answer.get("content", found.get(names.TOOL_RESULT)),
        names.ERROR_TYPE: "tool_error" if answer.get("status") == "error" else None,
    }


LANGCHAIN = openinference.for_framework("LangChain", "langchain", _refine_langchain)


def _refine_llama_index(span: StoredSpan, found: Values) -> Values:
    owner, _, method = span.name.rpartition(".")
    if found.get(names.OPERATION) == "chat":
        return _llama_index_model(span, method, found)
    if found.get(names.OPERATION) == "execute_tool":
        return _llama_index_tool(found)
    return IMPLIED_AGENT if method == "run" and owner.endswith(("Agent", "AgentWorkflow")) else {}


def _llama_index_model(span: StoredSpan, method: str, found: Values) -> Values:
    """Every method of a model's class is of kind LLM, also those that only prepare a request."""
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


LLAMA_INDEX = openinference.for_framework("LlamaIndex", "llama_index", _refine_llama_index)


def _refine_openai_agents(span: StoredSpan, found: Values) -> Values:
    values = span.attributes
    if found.get(names.OPERATION) == "invoke_agent":
        # The span of the whole trace is of kind AGENT too, but only holds the agents.
        is_agent = "agent.name" in values or "graph.node.id" in values
        return {} if is_agent else {names.OPERATION: None, names.AGENT_NAME: None}
    if found.get(names.OPERATION) != "chat":
        return {}
    sent = openinference.shown(values.get("input.value"))
    if values.get("input.mime_type") == "application/json":
        sent = parse_json(sent)
    if not found.get(names.INPUT_MESSAGES) and not isinstance(sent, str):
        sent = None  # the user hid the messages
    response = parse_json(values.get("output.value"))
    if responses.is_response(response):
        return from_echo(response, sent)
    tools = {} if found.get(names.TOOL_DEFINITIONS) else UNDEFINED_TOOLS
    return tools | {names.INPUT_MESSAGES: from_chat(items(sent))}


OPENAI_AGENTS = openinference.for_framework(
    "the OpenAI Agents SDK", "openai_agents", _refine_openai_agents
)
