"""The codec for Anthropic's Messages API, and the rules of Claude's settings on any API.

Its content blocks are parsed in `chat`, because gateways mix them into chat messages.
"""

import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from shadowloop.formats import chat
from shadowloop.formats.blocks import (
    Conversation,
    Dialect,
    closed_schema,
    dump_conversation,
    text_block,
    tool_name,
)
from shadowloop.formats.cache_points import Block, dump_mark, find_points, take_points
from shadowloop.formats.requests import SYSTEM_ROLES, OutgoingPrompt, ParsedRequest, parse_extras
from shadowloop.formats.values import count, fields, is_given, items, json_text, text
from shadowloop.records.messages import Reply

EXTRAS = frozenset(
    {"context_management", "inference_geo", "service_tier", "speed", "output_config.task_budget"}
)
DEFAULT_MAX_TOKENS = 8_000
"""The API demands a limit on the reply's length. This one is sent where none was recorded."""
BEDROCK_FIELDS = "additionalModelRequestFields"

_VERSION = "2026-10-21"
_SAMPLING_VERSION = "2023-06-01"  # Later versions of the API refuse the sampling parameters.
_RECORDED_FIELDS = EXTRAS | {"thinking", "top_k"}
_KNOWN_FIELDS = chat.KNOWN_FIELDS | {
    *("stop_sequences", "output_config", "output_format", "cache_control", "betas", "thread"),
    *("diagnostics", "user_profile_id", "workspace_id", "anthropic_version", "anthropic_beta"),
}
_OWN_FIELDS = ("stop_sequences", "output_config", "betas", "anthropic_version", "inference_geo")
_CHAT_FIELDS = ("response_format", "max_completion_tokens", "reasoning_effort", "stop")
_OWN_BLOCKS = ("tool_use", "tool_result", "redacted_thinking", "server_tool_use")
_TOOL_FIELDS = ("input_examples", "defer_loading", "allowed_callers")
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_EFFORTS = {"none": "low", "minimal": "low"}
_BETA = re.compile(r"[\w.-]{1,80}")
# These betas are about a login, or about state and tools at the provider, none of which is sent.
_UNSENT_BETAS = ("oauth", "message-threads", "mcp-", "user-profiles", "resumption", "fallback-")
_CLAUDE_VERSION = re.compile(r"claude-(?:[a-z]+-)?v?(\d)(?:[-.](\d)(?!\d))?")
_NEWEST = (99, 0)
_MIN_THINKING_TOP_P = 0.95


def is_request(request: Mapping[str, Any]) -> bool:
    """Return whether a request is of this API.

    `thinking`, `cache_control` and the model's name prove nothing, since LiteLLM and gateways take
    them in chat requests.
    """
    if "messages" not in request:
        return False
    tools = [fields(tool) for tool in items(request.get("tools"))[:1]]
    if any("function" in tool for tool in tools) or any(map(request.get, _CHAT_FIELDS)):
        return False
    has_own_blocks = False
    for position, message in enumerate(map(fields, items(request["messages"]))):
        role = message.get("role")
        if role == "tool" or "tool_calls" in message or (role in SYSTEM_ROLES and not position):
            return False
        has_own_blocks = has_own_blocks or any(map(_is_own_block, items(message.get("content"))))
    return (
        has_own_blocks
        or any("input_schema" in tool for tool in tools)
        or any(is_given(request.get(name)) for name in _OWN_FIELDS)
        or fields(request.get("thread")).get("type") in ("create", "continue")
        or fields(request.get("tool_choice")).get("type") in ("tool", *_TOOL_CHOICES)
        or (is_given(request.get("system")) and "claude" in (text(request.get("model")) or ""))
    )


def parse_request(request: Mapping[str, Any]) -> ParsedRequest:
    """Return a request taken apart."""
    parsed = chat.parse_request({**request, "messages": ()})
    points, messages = find_points(request, parsed.tools)
    output_config = fields(request.get("output_config"))
    extras = parse_extras(request, _RECORDED_FIELDS, _KNOWN_FIELDS)
    extras |= parse_extras(output_config, ["task_budget"], ["effort", "format"], "output_config.")
    for tool in map(fields, parsed.tools):
        extras |= {f"tools.{name}": None for name in _TOOL_FIELDS if tool.get(name)}
    for message in map(fields, messages):
        if message.get("role") == "system":
            extras |= parse_extras(message, (), ("role", "content"), "messages.")
    if points:
        extras["cache_control"] = points
    if betas := _parse_betas(request):
        extras["betas"] = betas
    previous_id = text(fields(request.get("thread")).get("previous_message_id"))
    hidden = {"thread": previous_id, "compaction": request.get("compaction")}
    return parsed._replace(
        api="anthropic",
        raw_messages=messages,
        parameters=parse_parameters(request),
        extras=extras,
        unrecorded=parsed.unrecorded + tuple(filter(hidden.get, hidden)),
        previous_id=previous_id,
    )


def parse_parameters(request: Mapping[str, Any]) -> dict[str, Any]:
    """Return a request's parameters under the chat API's names. It may use those names itself."""
    choice, output_config = fields(request.get("tool_choice")), fields(request.get("output_config"))
    renamed = {
        "stop": request.get("stop_sequences"),
        "reasoning_effort": output_config.get("effort"),
        "tool_choice": _TOOL_CHOICES.get(text(choice.get("type")) or ""),
        "parallel_tool_calls": False if choice.get("disable_parallel_tool_use") else None,
    }
    if choice.get("type") == "tool":
        renamed["tool_choice"] = {"type": "function", "function": {"name": choice.get("name")}}
    output_format = request.get("output_format") or output_config.get("format")
    if schema := _parse_schema(output_format):
        name = output_format.get("name") if isinstance(output_format, Mapping) else None
        json_schema = {"name": name or "reply", "schema": schema}
        renamed["response_format"] = {"type": "json_schema", "json_schema": json_schema}
    given = {name: value for name, value in renamed.items() if is_given(value)}
    return chat.parse_parameters(request) | given


def is_response(raw: object) -> bool:
    """Return whether a value is a response of this API."""
    response = fields(raw)
    return isinstance(response.get("content"), list) and (
        "stop_reason" in response or response.get("type") == "message"
    )


def parse_response(raw: object) -> Reply:
    """Return the reply in a response."""
    return chat.parse_response(raw)


def dump_request(prompt: OutgoingPrompt) -> dict[str, Any]:
    """Return the body of a request."""
    version = claude_version(prompt.model) or _NEWEST
    is_recorded_api = prompt.recorded_api == "anthropic"
    dialect = Dialect(
        is_recorded_api,
        reasoning=prompt.recorded_api in ("anthropic", None),  # Replay's loop has no recorded API.
        system_turns=is_recorded_api and version >= (4, 8),
        prefill=prompt.recorded_api in ("anthropic", "bedrock") and takes_prefill(prompt.model),
        strict=version >= (4, 5) and "strict" not in prompt.refused,
    )
    points = take_points(prompt)
    in_blocks = [point for point in points if point["in"] != "request"]
    conversation = dump_conversation(prompt, dialect, in_blocks)
    body = dump_settings(prompt, conversation, dialect)
    if points and points[-1]["in"] == "request":
        body["cache_control"] = dump_mark(points[-1])
    if not conversation.tools and not is_recorded_api and (called := _called_tools(conversation)):
        body |= {"tools": called, "tool_choice": {"type": "none"}}

    is_older = "anthropic-version" in prompt.refused or body.keys() & {
        "temperature",
        "top_p",
        "top_k",
    }
    prompt.headers["anthropic-version"] = _SAMPLING_VERSION if is_older else _VERSION
    if betas := take_betas(prompt):
        prompt.headers["anthropic-beta"] = ",".join(betas)
    if conversation.tools:
        body["tools"] = conversation.tools
    if conversation.system:
        body["system"] = _shortened(conversation.system)
    messages = [turn | {"content": _shortened(turn["content"])} for turn in conversation.turns]
    limit = {"max_tokens": default_max_tokens(prompt.model)}
    return {"model": prompt.model, **limit, **body, "messages": messages}


def path(model: str, base_path: str) -> str:
    """Return the path of a request. Anthropic's client takes an address without the version."""
    return f"{base_path.removesuffix('/v1')}/v1/messages"


def claude_version(model: str) -> tuple[int, int] | None:
    """Return the version in the name of a Claude model, or None for any other name."""
    found = _CLAUDE_VERSION.search(model.lower())
    return (int(found[1]), int(found[2] or 0)) if found else None


def default_max_tokens(model: str) -> int:
    """Return the limit for a request that has none. Claude 3 refuses the usual one."""
    return 4_096 if (claude_version(model) or _NEWEST) <= (3, 0) else DEFAULT_MAX_TOKENS


def takes_prefill(model: str) -> bool:
    """Return whether a model continues a last turn of its own. Claude stopped with 4.6."""
    return (claude_version(model) or (0, 0)) < (4, 6)


def dump_settings(
    prompt: OutgoingPrompt, conversation: Conversation, dialect: Dialect, *, is_claude: bool = True
) -> dict[str, Any]:
    """Return the settings that a model can take together, under Anthropic's names."""
    stop = prompt.take("stop")
    stops = [one for one in items(stop) or [stop] if isinstance(one, str)]
    if is_claude and not all(map(str.strip, stops)):
        prompt.leave_out("blank stop sequences")
    settings: dict[str, Any] = {
        "max_tokens": prompt.take_max_tokens(),
        "stop_sequences": [one for one in stops if one.strip() or not is_claude] or None,
        "tool_choice": _dump_tool_choice(prompt, is_claude) if conversation.tools else None,
    }
    if is_claude:
        settings["thinking"] = _dump_thinking(prompt, conversation, settings)
    thinks = fields(settings.get("thinking")).get("type") not in (None, "disabled")
    settings |= _dump_sampling(prompt, thinks, is_claude)
    output_config = {
        "effort": _dump_effort(prompt) if is_claude or dialect.is_recorded_api else None,
        "format": _dump_format(prompt, conversation, dialect),
    }
    settings["output_config"] = _given(output_config) or None
    return _given(settings)


def take_betas(prompt: OutgoingPrompt) -> list[str]:
    """Return the beta features to ask for."""
    return _sendable_betas(prompt.take("betas"))


def _sendable_betas(names: object) -> list[str]:
    betas = filter(None, map(text, items(names)))
    return [beta for beta in betas if _BETA.fullmatch(beta) and not beta.startswith(_UNSENT_BETAS)]


def _is_own_block(raw: object) -> bool:
    block = fields(raw)
    return block.get("type") in _OWN_BLOCKS or "source" in block or "signature" in block


def _parse_betas(request: Mapping[str, Any]) -> list[str]:
    headers = fields(request.get("extra_headers"))
    given = [value for name, value in headers.items() if str(name).lower() == "anthropic-beta"]
    given += [*items(request.get("betas")), *items(request.get("anthropic_beta"))]
    names = (name.strip() for value in given for name in (text(value) or "").split(","))
    return _sendable_betas(list(dict.fromkeys(names)))


def _parse_schema(output_format: Any) -> object:
    """Return the schema of a structured reply. The client rewrites that of a class."""
    if isinstance(output_format, Mapping) or not is_given(output_format):
        return fields(output_format).get("schema")
    with suppress(Exception):
        schema = sys.modules["pydantic"].TypeAdapter(output_format).json_schema()
        client = sys.modules.get("anthropic")
        return client.transform_schema(schema) if client else schema
    return None


def _dump_tool_choice(prompt: OutgoingPrompt, is_claude: bool) -> Block | None:
    recorded = prompt.unsent.get("tool_choice")
    kind = next((kind for kind, name in _TOOL_CHOICES.items() if name == recorded), None)
    choice: Block | None = {"type": kind} if kind else None
    if name := text(fields(fields(recorded).get("function")).get("name")):
        choice = {"type": "tool", "name": tool_name(name, prompt)}
    if choice:
        prompt.take("tool_choice")
    if is_claude and prompt.take("parallel_tool_calls") is False and kind != "none":
        return {"type": "auto", **(choice or {}), "disable_parallel_tool_use": True}
    return choice


def _dump_thinking(
    prompt: OutgoingPrompt, conversation: Conversation, settings: dict[str, Any]
) -> Mapping[str, Any] | None:
    """LiteLLM's chat requests and Bedrock's hold the same object as Anthropic's."""
    names = ("thinking", f"{BEDROCK_FIELDS}.thinking", f"{BEDROCK_FIELDS}.reasoning_config")
    name = next((name for name in names if "type" in fields(prompt.unsent.get(name))), None)
    if name is None:
        return None
    thinking = fields(prompt.unsent[name])
    if thinking["type"] == "enabled":
        budget = count(thinking.get("budget_tokens")) or 0
        is_forced = fields(settings["tool_choice"]).get("type") in ("any", "tool")
        # With interleaved thinking, the budget is for the whole turn and may pass the limit.
        is_interleaved = "interleaved-thinking" in str(prompt.unsent.get("betas"))
        fits = is_interleaved or budget < (settings["max_tokens"] or budget + 1)
        if is_forced or not (budget and fits and conversation.can_think):
            prompt.leave_out(name)
            return None
        settings["max_tokens"] = settings["max_tokens"] or budget + DEFAULT_MAX_TOKENS
    return fields(prompt.take(name))


def _dump_sampling(prompt: OutgoingPrompt, thinks: bool, is_claude: bool) -> dict[str, Any]:
    """Claude takes none of these while it thinks, and since 4.1 not both of the first two."""
    sampling: dict[str, Any] = {}
    temperature, top_p = prompt.unsent.get("temperature"), prompt.unsent.get("top_p")
    if isinstance(temperature, int | float) and (temperature == 1 or not thinks):
        sampling["temperature"] = min(max(prompt.take("temperature"), 0), 1)
        if temperature > 1:
            prompt.leave_out("temperature above 1")
    clashes = bool(sampling) and (claude_version(prompt.model) or (0, 0)) >= (4, 1)
    if isinstance(top_p, int | float) and (top_p >= _MIN_THINKING_TOP_P or not thinks):
        if clashes and temperature == 1 and top_p != 1:
            sampling, clashes = {}, False
        if not clashes:
            sampling["top_p"] = prompt.take("top_p")
    for name in ("top_k", f"{BEDROCK_FIELDS}.top_k") if is_claude and not thinks else ():
        if count(prompt.unsent.get(name)):
            sampling["top_k"] = prompt.take(name)
    return sampling


def _dump_effort(prompt: OutgoingPrompt) -> str | None:
    version = claude_version(prompt.model) or _NEWEST
    if version < ((4, 5) if "opus" in prompt.model else (4, 6)):
        return None
    effort = text(prompt.take("reasoning_effort"))
    return effort and _EFFORTS.get(effort, effort)


def _dump_format(
    prompt: OutgoingPrompt, conversation: Conversation, dialect: Dialect
) -> Block | None:
    """Return the format of a structured reply. A model that lacks that is asked for it in words."""
    wanted = fields(prompt.unsent.get("response_format"))
    schema = fields(wanted.get("json_schema")).get("schema")
    if schema and dialect.strict:
        prompt.take("response_format")
        schema = schema if dialect.is_recorded_api else closed_schema(schema)
        return {"type": "json_schema", "schema": schema}
    if wanted.get("type") in ("json_schema", "json_object"):
        shape = f" It must fit this JSON schema: {json_text(schema)}" if schema else ""
        request = f"Reply with one JSON object, with no other text and no code fence.{shape}"
        conversation.system.append(text_block(request))
    return None


def _called_tools(conversation: Conversation) -> list[Block]:
    """Return bare definitions of the tools that were called, for a request that offers none."""
    blocks = (block for turn in conversation.turns for block in turn["content"])
    names = dict.fromkeys(block["name"] for block in blocks if block["type"] == "tool_use")
    return [{"name": name, "input_schema": {"type": "object"}} for name in names]


def _shortened(blocks: list[Block]) -> str | list[Block]:
    is_plain = len(blocks) == 1 and blocks[0].keys() == {"type", "text"}
    return str(blocks[0]["text"]) if is_plain else blocks


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
