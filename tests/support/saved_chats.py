"""One short chat, as each API, SDK and coding agent saves it.

The user asks for help, the model looks up an item, and then it answers.
"""

import json

SYSTEM, ASKED, FOUND, ANSWER = "Be brief.", "Help me.", "3 left", "Done."
ARGUMENTS = {"item": "A1"}
SCHEMA = {"type": "object", "properties": {"item": {"type": "string"}}}
FUNCTION = {"name": "get_stock", "parameters": SCHEMA}
CALL = {"name": "get_stock", "arguments": json.dumps(ARGUMENTS)}
TOOL_USE = {"type": "tool_use", "id": "t1", "name": "get_stock", "input": ARGUMENTS}
TOOL_RESULT = {"type": "tool_result", "tool_use_id": "t1", "content": FOUND}
_USER, _DONE = {"role": "user", "content": ASKED}, {"role": "assistant", "content": ANSWER}
_IDS = {"toolCallId": "t1", "toolName": "get_stock"}
_SETTINGS = {"model": "m", "temperature": 0.25}


def _turns(key, model, *blocks):
    roles = ("user", model) * 2
    return [{"role": role, key: [block]} for role, block in zip(roles, blocks, strict=True)]


def _vercel(*messages):
    tools = {"get_stock": {"inputSchema": SCHEMA}}
    return {**_SETTINGS, "system": SYSTEM, "tools": tools, "messages": list(messages)}


def _ui(*parts):
    asked = {"id": "a", "role": "user", "parts": [{"type": "text", "text": ASKED}]}
    reply = [*parts, {"type": "step-start"}, {"type": "text", "text": ANSWER}]
    return _vercel(asked, {"id": "b", "role": "assistant", "parts": reply})


_INVOCATION = {**_IDS, "state": "result", "args": ARGUMENTS, "result": FOUND}

REQUESTS = {
    "chat": {
        **_SETTINGS,
        "tools": [{"type": "function", "function": FUNCTION}],
        "messages": [
            {"role": "system", "content": SYSTEM},
            _USER,
            {"role": "assistant", "tool_calls": [{"id": "t1", "function": CALL}]},
            {"role": "tool", "tool_call_id": "t1", "content": FOUND},
            _DONE,
        ],
    },
    "responses": {
        **_SETTINGS,
        "instructions": SYSTEM,
        "tools": [{"type": "function", **FUNCTION}],
        "input": [
            _USER,
            {"type": "function_call", "call_id": "t1", **CALL},
            {"type": "function_call_output", "call_id": "t1", "output": FOUND},
            _DONE,
        ],
    },
    "anthropic": {
        **_SETTINGS,
        "system": [{"type": "text", "text": SYSTEM}],
        "tools": [{"name": "get_stock", "input_schema": SCHEMA}],
        "messages": _turns("content", "assistant", ASKED, TOOL_USE, TOOL_RESULT, ANSWER),
    },
    "gemini": {
        "systemInstruction": {"parts": [{"text": SYSTEM}]},
        "generationConfig": {"temperature": 0.25},
        "tools": [{"functionDeclarations": [FUNCTION]}],
        "contents": _turns(
            "parts",
            "model",
            {"text": ASKED},
            {"functionCall": {"name": "get_stock", "args": ARGUMENTS}},
            {"functionResponse": {"name": "get_stock", "response": {"output": FOUND}}},
            {"text": ANSWER},
        ),
    },
    "bedrock": {
        "modelId": "m",
        "system": [{"text": SYSTEM}],
        "inferenceConfig": {"temperature": 0.25},
        "toolConfig": {
            "tools": [{"toolSpec": {"name": "get_stock", "inputSchema": {"json": SCHEMA}}}]
        },
        "messages": _turns(
            "content",
            "assistant",
            {"text": ASKED},
            {"toolUse": {"toolUseId": "t1", "name": "get_stock", "input": ARGUMENTS}},
            {"toolResult": {"toolUseId": "t1", "content": [{"text": FOUND}]}},
            {"text": ANSWER},
        ),
    },
    "vercel 4": _vercel(
        _USER,
        {"role": "assistant", "content": [{"type": "tool-call", **_IDS, "args": ARGUMENTS}]},
        {"role": "tool", "content": [{"type": "tool-result", **_IDS, "result": FOUND}]},
        _DONE,
    ),
    "vercel 6": _vercel(
        _USER,
        {"role": "assistant", "content": [{"type": "tool-call", **_IDS, "input": ARGUMENTS}]},
        {
            "role": "tool",
            "content": [
                {"type": "tool-result", **_IDS, "output": {"type": "text", "value": FOUND}}
            ],
        },
        _DONE,
    ),
    "vercel 4 without parts": _vercel(_USER, {**_DONE, "toolInvocations": [_INVOCATION]}),
    "vercel 4 ui": _ui({"type": "tool-invocation", "toolInvocation": _INVOCATION}),
    "vercel 6 ui": _ui(
        {"type": "data-weather", "data": 1},
        {"type": "tool-get_stock", "toolCallId": "t1", "state": "output-available"}
        | {"input": ARGUMENTS, "output": FOUND},
    ),
}


def at(second):
    return f"2026-09-01T10:{second // 60:02}:{second % 60:02}.000Z"


def claude_user(second, content, **more):
    line = {"type": "user", "uuid": f"u{second}", "sessionId": "s1", "timestamp": at(second)}
    return line | {"version": "2.1.0", "message": {"role": "user", "content": content}, **more}


def claude_reply(second, reply_id, block, sent, written, **more):
    usage = {"input_tokens": 10, "cache_read_input_tokens": sent - 10, "output_tokens": written}
    message = {"id": reply_id, "model": "claude-sonnet-4-5", "content": [block], "usage": usage}
    return claude_user(second, None, type="assistant", message=message, **more)


CLAUDE_CODE = [
    {"type": "summary", "summary": "Stock", "leafUuid": "u4"},
    claude_user(0, ASKED),
    claude_reply(1, "m1", {"type": "text", "text": "Looking."}, 100, 1),
    claude_reply(2, "m1", TOOL_USE, 100, 10),
    claude_user(3, [TOOL_RESULT | {"is_error": True}]),
    claude_reply(4, "m2", {"type": "text", "text": ANSWER}, 200, 20),
]


def codex(second, kind, **payload):
    return {"timestamp": at(second), "type": kind, "payload": payload}


def codex_says(second, role, text):
    return codex(second, "response_item", type="message", role=role, content=text)


def codex_count(second, sent, written):
    total = {"input_tokens": sent, "output_tokens": written}
    return codex(second, "event_msg", type="token_count", info={"total_token_usage": total})


CODEX = [
    codex(0, "session_meta", id="s1", cli_version="0.1"),
    codex(0, "turn_context", model="gpt-5.1"),
    codex_says(0, "user", "<environment_context>here</environment_context>"),
    codex_says(0, "user", ASKED),
    codex(1, "response_item", type="function_call", call_id="t1", **CALL),
    codex_count(1, 100, 10),
    codex(3, "response_item", type="function_call_output", call_id="t1", output="Exit code: 2\n"),
    codex_count(3, 100, 10),
    codex_says(4, "assistant", ANSWER),
    codex_count(4, 300, 30),
]

_RESPONSE = [{"functionResponse": {"id": "t1", "name": "get_stock", "response": {"error": "no"}}}]
_CALLING = {
    "id": "b",
    "type": "gemini",
    "timestamp": at(1),
    "content": "",
    "model": "gemini-2.5-pro",
}
_GEMINI_CALL = {"id": "t1", "name": "get_stock", "args": ARGUMENTS, "status": "error"}
GEMINI_CLI = [
    {"sessionId": "s1", "projectHash": "0", "startTime": at(0)},
    {"id": "a", "type": "user", "timestamp": at(0), "content": [{"text": ASKED}]},
    _CALLING,
    _CALLING
    | {"tokens": {"input": 100, "output": 4, "thoughts": 6}}
    | {"toolCalls": [_GEMINI_CALL | {"result": _RESPONSE}]},
    {"id": "c", "type": "user", "timestamp": at(3), "content": _RESPONSE},
    {"$set": {"lastUpdated": at(3)}},
    _CALLING | {"id": "d", "timestamp": at(4), "tokens": {"input": 200, "output": 20}},
]

ATIF = {
    "schema_version": "ATIF-v1.7",
    "session_id": "s1",
    "agent": {"name": "shop", "version": "1", "tool_definitions": REQUESTS["chat"]["tools"]},
    "steps": [
        {"step_id": 1, "source": "system", "message": SYSTEM},
        {"step_id": 2, "source": "user", "message": ASKED, "timestamp": at(0)},
        {
            "step_id": 3,
            "source": "agent",
            "timestamp": at(1),
            "message": "",
            "tool_calls": [
                {"tool_call_id": "t1", "function_name": "get_stock", "arguments": ARGUMENTS}
            ],
            "observation": {"results": [{"content": FOUND, "extra": {"is_error": True}}]},
            "metrics": {"prompt_tokens": 100, "completion_tokens": 10},
        },
        {"step_id": 4, "source": "agent", "message": ANSWER, "timestamp": at(4)}
        | {"metrics": {"prompt_tokens": 200, "completion_tokens": 20}},
    ],
}

SESSIONS = {"claude-code": CLAUDE_CODE, "codex": CODEX, "gemini-cli": GEMINI_CLI, "shop": [ATIF]}
