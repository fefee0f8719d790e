"""Spans in OTLP's JSON, as other people's instrumentation would send them."""

import json

START_NS = 1_750_000_000 * 10**9
TRACE = "ab" * 16


def any_value(value):
    if isinstance(value, bool):
        return {"boolValue": value}
    if isinstance(value, int):
        return {"intValue": str(value)}
    if isinstance(value, float):
        return {"doubleValue": value}
    if isinstance(value, list):
        return {"arrayValue": {"values": [any_value(member) for member in value]}}
    if isinstance(value, dict):
        return {"kvlistValue": {"values": key_values(value)}}
    return {"stringValue": value}


def key_values(values):
    return [
        {"key": key, "value": any_value(value)}
        for key, value in values.items()
        if value is not None
    ]


def span(number, parent, start, end, attributes=None, name="span", trace=TRACE, **more):
    """Times are in seconds from `START_NS`."""
    return {
        "traceId": trace,
        "spanId": f"{number:016x}",
        "parentSpanId": f"{parent:016x}" if parent else "",
        "name": name,
        "startTimeUnixNano": str(START_NS + int(start * 10**9)),
        "endTimeUnixNano": str(START_NS + int(end * 10**9)),
        "attributes": key_values(attributes or {}),
        **more,
    }


def agent(name="support", version="v1", conversation=None):
    return {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": name,
        "gen_ai.agent.version": version,
        "gen_ai.conversation.id": conversation,
    }


def text(role, content):
    return {"role": role, "parts": [{"type": "text", "content": content}]}


def asks(tool, arguments, call_id="call_1"):
    part = {"type": "tool_call", "id": call_id, "name": tool, "arguments": arguments}
    return {"role": "assistant", "parts": [part]}


def chat(prompt=None, reply=None, tokens=None, model="gpt-4o"):
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": model,
        "gen_ai.input.messages": prompt and json.dumps(prompt),
        "gen_ai.output.messages": reply and json.dumps([reply]),
        "gen_ai.usage.input_tokens": tokens and tokens[0],
        "gen_ai.usage.output_tokens": tokens and tokens[1],
    }


def tool(name, arguments=None, result=None, call_id=None):
    return {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": name,
        "gen_ai.tool.call.id": call_id,
        "gen_ai.tool.call.arguments": None if arguments is None else json.dumps(arguments),
        "gen_ai.tool.call.result": result,
    }


def request(*spans, service="shop"):
    resource = {"attributes": key_values({"service.name": service})}
    return {"resourceSpans": [{"resource": resource, "scopeSpans": [{"spans": list(spans)}]}]}
