"""LlamaIndex under OpenInference, which has a span for each method, named `Class.method`."""

from shadowloop.assembly.dialects import openinference
from shadowloop.assembly.dialects.dialect import IMPLIED_AGENT, UNTIMED, Values
from shadowloop.assembly.spans import Span
from shadowloop.records import attributes as names
from shadowloop.records.formats.values import fields, items, parse_json, text


def _refine(span: Span, found: Values) -> Values:
    owner, _, method = span.name.rpartition(".")
    if found.get(names.OPERATION) == "chat":
        return _model(span, method, found)
    if found.get(names.OPERATION) == "execute_tool":
        return _tool(found)
    return IMPLIED_AGENT if method == "run" and owner.endswith(("Agent", "AgentWorkflow")) else {}


def _model(span: Span, method: str, found: Values) -> Values:
    """Every method of a model's class is of kind LLM, also those that only prepare a request."""
    if not method.endswith(("chat", "complete")) and not found.get(names.OUTPUT_MESSAGES):
        return {names.OPERATION: None}
    # The span of a stream is dated to when the stream was made, before the request went out.
    return {UNTIMED: any(event.time_ns > (span.end_ns or 0) for event in span.events)}


def _tool(found: Values) -> Values:
    given = fields(parse_json(found.get(names.TOOL_ARGUMENTS)))
    output = fields(parse_json(found.get(names.TOOL_RESULT)))
    refined: Values = {names.TOOL_ARGUMENTS: given["kwargs"]} if set(given) == {"kwargs"} else {}
    if "raw_output" in output:
        texts = (text(fields(block).get("text")) for block in items(output.get("blocks")))
        refined[names.TOOL_RESULT] = output.get("content") or "\n".join(filter(None, texts))
        refined[names.ERROR_TYPE] = "tool_error" if output.get("is_error") else None
    return refined


LLAMA_INDEX = openinference.for_framework("LlamaIndex", "llama_index", _refine)
