"""LangChain and LangGraph under OpenInference."""

from collections.abc import Iterator, Mapping
from typing import Any

from shadowloop.assembly.dialects import openinference
from shadowloop.assembly.dialects.dialect import IMPLIED_AGENT, Values
from shadowloop.assembly.spans import Span
from shadowloop.records import attributes as names
from shadowloop.records.formats import genai, hosted, responses
from shadowloop.records.formats.values import fields, items, parse_json, text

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


def _refine(span: Span, found: Values) -> Values:
    metadata = fields(parse_json(span.attributes.get("metadata")))
    shared = {
        names.CONVERSATION: span.attributes.get("session.id") or metadata.get("thread_id"),
        names.AGENT_NAME: metadata.get("lc_agent_name"),
    }
    if found.get(names.OPERATION) == "chat":
        return shared | _model(span.attributes, found)
    if found.get(names.OPERATION) == "execute_tool":
        return shared | _tool(found, metadata)
    if span.name == metadata.get("lc_agent_name") and "langgraph_node" in metadata:
        return shared | {names.OPERATION: "invoke_agent"}  # a sub-agent
    is_outermost = "langgraph_node" not in metadata and metadata.get("ls_integration") in _GRAPHS
    if is_outermost or span.name == _UNNAMED_GRAPH:
        name = None if span.name == _UNNAMED_GRAPH else span.name
        return shared | IMPLIED_AGENT | {names.AGENT_NAME: name}
    return {}


def _model(values: Mapping[str, Any], found: Values) -> Values:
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
        [made] = map(genai.write_message, responses.read_input(calls))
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


def _tool(found: Values, metadata: Mapping[str, Any]) -> Values:
    """The output is the whole message that answers the model."""
    output = fields(parse_json(found.get(names.TOOL_RESULT)))
    answer = fields(output.get("data")) if output.get("type") == "tool" else {}
    return {
        names.TOOL_CALL_ID: answer.get("tool_call_id") or metadata.get("lc_tool_call_id"),
        names.TOOL_RESULT: answer.get("content", found.get(names.TOOL_RESULT)),
        names.ERROR_TYPE: "tool_error" if answer.get("status") == "error" else None,
    }


LANGCHAIN = openinference.for_framework("LangChain", "langchain", _refine)
