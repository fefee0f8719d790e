"""The OpenAI Agents SDK under OpenInference."""

from shadowloop.assembly.dialects import openinference
from shadowloop.assembly.dialects.dialect import UNDEFINED_TOOLS, Values, from_chat
from shadowloop.assembly.dialects.responses_api import from_echo
from shadowloop.assembly.spans import Span
from shadowloop.records import attributes as names
from shadowloop.records.formats import responses
from shadowloop.records.formats.values import items, parse_json


def _refine(span: Span, found: Values) -> Values:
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


OPENAI_AGENTS = openinference.for_framework("the OpenAI Agents SDK", "openai_agents", _refine)
