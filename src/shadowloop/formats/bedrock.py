"""The codec for Bedrock's Converse API, which renames Anthropic's blocks in both directions.

It reads the arguments and results of boto3, in which binary data is bytes, and the JSON on the
wire, in which it is base64.
"""

import base64
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from shadowloop.formats import anthropic, chat, usage
from shadowloop.formats.anthropic import BEDROCK_FIELDS, claude_version
from shadowloop.formats.blocks import Dialect, dump_conversation
from shadowloop.formats.cache_points import Block, find_points, take_points
from shadowloop.formats.requests import OutgoingPrompt, ParsedRequest, parse_extras
from shadowloop.formats.values import fields, is_given, items, json_text, parse_json, text
from shadowloop.records.messages import Message, Reply, Usage

_MODEL_FIELDS = (
    *("context_management", "reasoningConfig", "reasoning_effort", "inferenceConfig"),
    *("top_k", "reasoning_config"),
)
EXTRAS = frozenset(
    {
        *("guardrailConfig", "performanceConfig", "serviceTier"),
        *(f"{BEDROCK_FIELDS}.{name}" for name in _MODEL_FIELDS),
    }
)

_INFERENCE_NAMES = {
    "maxTokens": "max_tokens",
    "temperature": "temperature",
    "topP": "top_p",
    "stopSequences": "stop_sequences",
}
_USAGE_NAMES = {
    "inputTokens": "input_tokens",
    "outputTokens": "output_tokens",
    "cacheReadInputTokens": "cache_read_input_tokens",
    "cacheWriteInputTokens": "cache_creation_input_tokens",
}
_OWN_FIELDS = ("modelId", "inferenceConfig", "toolConfig", BEDROCK_FIELDS)
_KNOWN_FIELDS = chat.KNOWN_FIELDS | {
    *_OWN_FIELDS,
    *("outputConfig", "requestMetadata", "additionalModelResponseFieldPaths", "promptVariables"),
    "projectIdentifier",
}
_HIDDEN_MODEL_FIELDS = ("tools", "mcp_servers", "container", "system")
_KNOWN_MODEL_FIELDS = (*_HIDDEN_MODEL_FIELDS, "anthropic_beta", "output_config", "tool_choice")
_BLOCK_KINDS = {"text", "image", "document", "toolUse", "toolResult", "reasoningContent"}
_BLOCK_KINDS |= {"guardContent", "cachePoint"}
_ENFORCES_NO_SCHEMAS = re.compile(r"meta\.llama|cohere\.|titan|nova-(?:micro|lite|pro|premier)")
STREAM_EVENTS = frozenset(
    {"messageStart", "contentBlockStart", "contentBlockDelta", "messageStop", "metadata"}
)


def is_request(request: Mapping[str, Any]) -> bool:
    """Return whether a request is of this API, whose blocks have no `type`."""
    if "messages" not in request:
        return "modelId" in request and "promptVariables" in request
    if any(name in request and is_given(request[name]) for name in _OWN_FIELDS):
        return True
    firsts = items(request["messages"])[:1]
    return any(
        map(is_block, (one for first in firsts for one in items(fields(first).get("content"))))
    )


def is_block(raw: object) -> bool:
    """Return whether a content block is of this API."""
    block = fields(raw)
    return len(block) == 1 and not _BLOCK_KINDS.isdisjoint(block)


def parse_request(request: Mapping[str, Any]) -> ParsedRequest:
    """Return a request taken apart."""
    tool_config, own = fields(request.get("toolConfig")), fields(request.get(BEDROCK_FIELDS))
    tools = items(tool_config.get("tools") or request.get("tools"))
    points, messages = find_points(request, tools)
    extras = parse_extras(request, EXTRAS, _KNOWN_FIELDS)
    recorded = (*_MODEL_FIELDS, "thinking")
    extras |= parse_extras(own, recorded, _KNOWN_MODEL_FIELDS, f"{BEDROCK_FIELDS}.")
    if guardrail := fields(extras.get("guardrailConfig")):
        unstreamed = guardrail.keys() - {"streamProcessingMode"}
        extras["guardrailConfig"] = {name: guardrail[name] for name in sorted(unstreamed)}
        contents = (items(fields(message).get("content")) for message in messages)
        if any("guardContent" in fields(block) for content in contents for block in content):
            extras["guardContent"] = None
    if points:
        extras["cachePoint"] = points
    if betas := items(own.get("anthropic_beta")):
        extras["betas"] = list(betas)
    model = text(request.get("modelId")) or text(request.get("model"))
    unrecorded = [f"{BEDROCK_FIELDS}.{name}" for name in _HIDDEN_MODEL_FIELDS if own.get(name)]
    unrecorded += ["prompt"] if ":prompt/" in (model or "") else []
    return ParsedRequest(
        "bedrock",
        model,
        tuple(chat.parse_content(_renamed_content(request.get("system")))),
        messages,
        parse_messages,
        tools,
        _parse_parameters(request),
        extras,
        tuple(unrecorded),
        request.get("stream") is True,
    )


def parse_messages(raw: Sequence[object]) -> tuple[Message, ...]:
    """Return the messages of a history."""
    return tuple(map(parse_message, raw))


def parse_message(raw: object) -> Message:
    """Return one message of a history or a response."""
    message = fields(raw)
    return chat.parse_message({**message, "content": _renamed_content(message.get("content"))})


def is_response(raw: object) -> bool:
    """Return whether a value is a response of this API, or the message taken from one."""
    response = fields(raw)
    output = response.get("output")
    if isinstance(output, dict) and "message" in output:
        return True
    return any(map(is_block, items(response.get("content"))[:1]))


def parse_response(raw: object) -> Reply:
    """Return the reply in a response. It names its model only if a prompt router chose one."""
    response = fields(raw)
    message = response if "content" in response else fields(response.get("output")).get("message")
    router = fields(fields(response.get("trace")).get("promptRouter"))
    return Reply(
        parse_message(message) if fields(message) else None,
        text(response.get("stopReason")),
        parse_usage(response),
        text(router.get("invokedModelId")),
        text(fields(response.get("ResponseMetadata")).get("RequestId")),
    )


def parse_usage(response: object) -> Usage | None:
    """Return the token counts of a response. As at Anthropic, `inputTokens` omits the cache."""
    return usage.parse_usage(_renamed_usage(fields(response)))


def as_anthropic_event(event: Mapping[str, Any]) -> dict[str, Any]:
    """Return an event of `converse_stream` as the event of Anthropic's that means the same."""
    name = next(iter(STREAM_EVENTS & event.keys()))
    body = fields(event[name])
    renamed = {"type": name, "index": body.get("contentBlockIndex")}
    delta = fields(body.get("delta"))
    reasoning = fields(delta.get("reasoningContent"))
    if name == "contentBlockStart" or "redactedContent" in reasoning:
        block = _renamed_block(body.get("start") or delta)
        return renamed | {"type": "content_block_start", "content_block": block}
    renamed["delta"] = {
        "text": delta.get("text"),
        "partial_json": fields(delta.get("toolUse")).get("input"),
        "thinking": reasoning.get("text"),
        "signature": reasoning.get("signature"),
        "stop_reason": body.get("stopReason"),
    }
    return renamed | {"usage": _renamed_usage(body)}


def dump_request(prompt: OutgoingPrompt) -> dict[str, Any]:
    """Return the body of a request."""
    model, is_recorded_api = prompt.model.lower(), prompt.recorded_api == "bedrock"
    version = claude_version(model)
    # The ARN of an inference profile or of provisioned throughput does not name its model.
    is_unnamed = model.startswith("arn:") and "." not in model.rpartition("/")[2]
    is_claude = "claude" in model or (is_unnamed and is_recorded_api)
    is_nova = "nova" in model
    enforces_schemas = version >= (4, 5) if version else not _ENFORCES_NO_SCHEMAS.search(model)
    dialect = Dialect(
        is_recorded_api,
        reasoning=is_claude and prompt.recorded_api in ("bedrock", None),
        system_turns=is_recorded_api and (version or (0, 0)) >= (4, 8),
        prefill=prompt.recorded_api in ("anthropic", "bedrock") and anthropic.takes_prefill(model),
        strict=enforces_schemas and "strict" not in prompt.refused,
        image_urls=False,
        # The API refuses tool blocks without tools, and has no way to forbid a call.
        tool_blocks=bool(prompt.tools) and prompt.unsent.get("tool_choice") != "none",
    )
    if prompt.tools and not dialect.tool_blocks:
        prompt.take("tool_choice")
        prompt.leave_out("tools that may not be called")
    caches = is_nova or (is_claude and (version or (4, 0)) >= (3, 5))
    points = take_points(prompt, automatic=not is_unnamed) if caches else []
    conversation = dump_conversation(prompt, dialect, points)
    schema_name = fields(fields(prompt.unsent.get("response_format")).get("json_schema")).get(
        "name"
    )
    settings = anthropic.dump_settings(prompt, conversation, dialect, is_claude=is_claude)
    if version and not is_recorded_api and "max_tokens" not in settings:
        settings["max_tokens"] = anthropic.default_max_tokens(model)
    dumper = _Dumper(prompt, is_claude, is_nova)

    own: Block = {name: settings[name] for name in ("thinking", "top_k") if name in settings}
    if is_claude and is_recorded_api and (betas := anthropic.take_betas(prompt)):
        own["anthropic_beta"] = betas
    body = {
        "system": list(dumper.blocks(conversation.system)),
        "inferenceConfig": {
            name: settings[key] for name, key in _INFERENCE_NAMES.items() if key in settings
        },
        "toolConfig": dumper.tool_config(conversation.tools, settings.get("tool_choice")),
        "outputConfig": _dump_output_config(settings.get("output_config", {}), schema_name),
        BEDROCK_FIELDS: own,
    }
    messages = [
        turn | {"content": list(dumper.blocks(turn["content"]))} for turn in conversation.turns
    ]
    return {"messages": messages, **{name: value for name, value in body.items() if value}}


def path(model: str, base_path: str) -> str:
    """Return the path of a request. A model's id may be an ARN, with colons and slashes."""
    return f"{base_path}/model/{quote(model, safe='')}/converse"


def _parse_parameters(request: Mapping[str, Any]) -> dict[str, Any]:
    inference, output = fields(request.get("inferenceConfig")), fields(request.get("outputConfig"))
    own = fields(request.get(BEDROCK_FIELDS))
    renamed = {key: inference.get(name) for name, key in _INFERENCE_NAMES.items()}
    renamed["tool_choice"] = own.get("tool_choice")
    for kind, choice in fields(fields(request.get("toolConfig")).get("toolChoice")).items():
        renamed["tool_choice"] = {"type": kind, **fields(choice)}
    structure = fields(fields(output.get("textFormat")).get("structure"))
    definition = fields(structure.get("jsonSchema"))
    output_config = {"effort": output.get("effort")}
    output_config["format"] = {**definition, "schema": parse_json(definition.get("schema"))}
    renamed["output_config"] = output_config | dict(fields(own.get("output_config")))
    return anthropic.parse_parameters(renamed)


def _renamed_usage(response: Mapping[str, Any]) -> dict[str, Any]:
    counts = fields(response.get("usage"))
    renamed = {key: counts[name] for name, key in _USAGE_NAMES.items() if name in counts}
    renamed["service_tier"] = fields(response.get("serviceTier")).get("type")
    renamed["speed"] = fields(response.get("performanceConfig")).get("latency")
    if details := [fields(detail) for detail in items(counts.get("cacheDetails"))]:
        renamed["cache_creation"] = {
            f"ephemeral_{detail.get('ttl')}_input_tokens": detail.get("inputTokens")
            for detail in details
        }
    return renamed


def _renamed_content(content: object) -> object:
    if not isinstance(content, list | tuple):
        return content
    return [_renamed_block(block) for block in content if "cachePoint" not in fields(block)]


def _renamed_block(raw: object) -> object:
    """Return a block as Anthropic spells it. One that has no such form keeps only its kind."""
    block = fields(raw)
    if "type" in block or not block:
        return raw
    kind, value = next(iter(block.items()))
    inner = fields(value)
    if kind in ("text", "json"):
        content = inner.get("text", value) if kind == "text" else value
        return {"type": "text", "text": json_text(content)}
    if kind == "guardContent":
        return _renamed_block(inner)
    if kind == "citationsContent":
        texts = (text(fields(one).get("text")) or "" for one in items(inner.get("content")))
        return {"type": "text", "text": "".join(texts)}
    if kind == "toolUse":
        return {**inner, "type": inner.get("type") or "tool_use", "id": inner.get("toolUseId")}
    if kind == "toolResult":
        return _renamed_result(inner)
    if kind == "reasoningContent" and "redactedContent" in inner:
        return {"type": "redacted_thinking", "data": _base64(inner["redactedContent"])}
    if kind == "reasoningContent":
        reasoning = fields(inner.get("reasoningText"))
        return {**reasoning, "type": "thinking", "thinking": reasoning.get("text")}
    if kind == "image":
        data = _base64(fields(inner.get("source")).get("bytes"))
        return {
            "type": kind,
            "source": {"media_type": f"image/{inner.get('format')}", "data": data},
        }
    return {"type": kind}


def _renamed_result(result: Mapping[str, Any]) -> Block:
    content = _renamed_content(result.get("content"))
    if isinstance(content, list):
        is_text = [fields(block).get("type") == "text" for block in content]
        blocks = zip(content, is_text, strict=True)
        content = [block if keep else {"type": "document"} for block, keep in blocks] or None
    return {
        "type": "tool_result",
        "tool_use_id": result.get("toolUseId"),
        "content": content,
        "is_error": result.get("status") == "error",
    }


def _base64(data: object) -> str | None:
    return base64.b64encode(data).decode() if isinstance(data, bytes | bytearray) else text(data)


def _dump_output_config(config: Mapping[str, Any], schema_name: object) -> Block:
    dumped = {"effort": config["effort"]} if "effort" in config else {}
    if "format" in config:
        definition = {
            "name": schema_name or "reply",
            "schema": json_text(config["format"]["schema"]),
        }
        dumped["textFormat"] = {"type": "json_schema", "structure": {"jsonSchema": definition}}
    return dumped


class _Dumper:
    """Renames Anthropic's blocks for one model. Only Claude and Nova take all of them."""

    def __init__(self, prompt: OutgoingPrompt, is_claude: bool, is_nova: bool) -> None:
        self._prompt, self._is_claude, self._takes_all = prompt, is_claude, is_claude or is_nova

    def blocks(self, blocks: Sequence[Block]) -> Iterator[Block]:
        for block in blocks:
            yield self._block(block)
            if "cache_control" not in block:
                continue
            if self._is_claude:
                yield {"cachePoint": block["cache_control"] | {"type": "default"}}
            elif block.get("type") in ("text", "image"):
                yield {"cachePoint": {"type": "default"}}
            elif not self._prompt.was_cached:
                self._prompt.leave_out("cache points on tools")

    def tool_config(self, tools: Sequence[Block], choice: Block | None) -> Block:
        config: Block = {"tools": list(self.blocks(tools))} if tools else {}
        if choice and choice.get("disable_parallel_tool_use"):
            self._prompt.leave_out("parallel_tool_calls")
        if choice and choice["type"] == "tool" and not self._takes_all:
            self._prompt.leave_out("tool_choice")
        elif choice:
            config["toolChoice"] = {
                choice["type"]: {"name": choice["name"]} if "name" in choice else {}
            }
        return config

    def _block(self, block: Block) -> Block:
        match block.get("type"):
            case "text":
                return {"text": block["text"]}
            case "image":
                source = block["source"]
                kind = source["media_type"].removeprefix("image/")
                return {"image": {"format": kind, "source": {"bytes": source["data"]}}}
            case "thinking":
                reasoning = {"text": block["thinking"], "signature": block["signature"]}
                return {"reasoningContent": {"reasoningText": reasoning}}
            case "redacted_thinking":
                return {"reasoningContent": {"redactedContent": block["data"]}}
            case "tool_use":
                call = {"toolUseId": block["id"], "name": block["name"], "input": block["input"]}
                return {"toolUse": call}
            case "tool_result":
                return {"toolResult": self._result(block)}
        spec = {name: block[name] for name in ("name", "description", "strict") if name in block}
        return {"toolSpec": spec | {"inputSchema": {"json": block["input_schema"]}}}

    def _result(self, block: Block) -> Block:
        content = block["content"]
        # A `json` block was recorded as compact JSON, which `json.dumps` does not write unasked.
        value = parse_json(content) if self._prompt.recorded_api == "bedrock" else None
        is_json = isinstance(value, dict) and json_text(value) == content
        inner = {"json": value} if is_json else {"text": content if content.strip() else "(empty)"}
        result = {"toolUseId": block["tool_use_id"], "content": [inner]}
        if block.get("is_error") and self._takes_all:
            result["status"] = "error"
        elif block.get("is_error"):
            self._prompt.leave_out("the status of failed tool calls")
        return result
