"""Reassembly of a streamed reply from any API's chunks, or from plain text."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from shadowloop.formats import bedrock, chat, gemini, hosted
from shadowloop.formats.responses import parse_item, parse_response
from shadowloop.formats.usage import parse_usage
from shadowloop.formats.values import fields, identifier, items, text
from shadowloop.records.messages import (
    REFUSAL,
    UNFINISHED,
    Message,
    Part,
    Reasoning,
    Reply,
    Text,
    ToolRequest,
)


@dataclass
class _PartialRequest:
    id: str | None = None
    name: str = ""
    arguments: list[str] = field(default_factory=list)


@dataclass
class _PartialReasoning:
    content: list[str] = field(default_factory=list)
    signature: str = ""


class StreamedReply:
    """Accumulates the chunks of one streamed reply."""

    def __init__(self) -> None:
        self._text: list[str] = []
        self._reasoning: dict[object, _PartialReasoning] = defaultdict(_PartialReasoning)
        self._requests: list[_PartialRequest] = []
        self._requests_by_index: dict[object, _PartialRequest] = {}
        self._hosted_results: list[Part] = []
        self._usage: dict[str, Any] = {}
        self._finish_reason: str | None = None
        self._is_refusal = False
        self._model: str | None = None
        self._id: str | None = None
        self._final_reply: Reply | None = None
        self._gemini: gemini.StreamedReply | None = None

    def add(self, raw: object) -> None:
        """Add a chunk of any supported API, or a piece of plain text."""
        if isinstance(raw, str):
            self._text.append(raw)
            return
        chunk = fields(raw)
        if "candidates" in chunk or "usageMetadata" in chunk or "promptFeedback" in chunk:
            self._gemini = self._gemini or gemini.StreamedReply()
            self._gemini.add(chunk)
            return
        if len(chunk) == 1 and not bedrock.STREAM_EVENTS.isdisjoint(chunk):
            chunk = bedrock.as_anthropic_event(chunk)
        if str(chunk.get("type")).startswith("response."):
            self._add_responses_event(chunk)
            return
        if chunk.get("type") == "error":  # OpenAI's client does not raise this error.
            self._finish_reason = UNFINISHED
        self._add_header(fields(chunk.get("message")) or chunk)
        for choice in map(fields, items(chunk.get("choices"))):
            if not choice.get("index"):
                self._add_openai_choice(choice)
        if "type" in chunk:
            self._add_anthropic_event(chunk)

    @property
    def reply(self) -> Reply:
        """The reply as far as it has arrived."""
        if self._gemini:
            return self._gemini.reply
        if self._final_reply is not None:
            return self._final_reply
        parts: list[Part] = [
            Reasoning("".join(block.content), block.signature or None)
            for block in list(self._reasoning.values())
        ]
        if content := "".join(self._text):
            parts.append(Text(content))
        for request in list(self._requests):
            parts.append(ToolRequest(request.id, request.name, "".join(request.arguments) or "{}"))
        message = Message("assistant", (*parts, *self._hosted_results))
        return Reply(message, self._finish_reason, parse_usage(self._usage), self._model, self._id)

    @property
    def whole_requests(self) -> tuple[ToolRequest, ...]:
        """The tool requests so far, without a last one whose arguments are still arriving."""
        requests = self.reply.message.requests if self.reply.message else ()
        if not requests or self._finish_reason or self._final_reply or self._gemini:
            return requests
        try:
            json.loads("".join(self._requests[-1].arguments))
        except (ValueError, RecursionError):
            return requests[:-1]
        return requests

    def _start_request(self, index: object, call_id: str | None, name: str) -> _PartialRequest:
        request = self._requests_by_index[index] = _PartialRequest(call_id, name)
        self._requests.append(request)
        return request

    def _add_header(self, header: Mapping[str, Any]) -> None:
        self._model = self._model or text(header.get("model"))
        self._id = self._id or text(header.get("id"))
        usage = fields(header.get("usage"))
        if tier := header.get("service_tier"):
            self._usage["service_tier"] = tier
        self._usage.update({key: value for key, value in usage.items() if value is not None})

    def _add_openai_choice(self, choice: Mapping[str, Any]) -> None:
        delta = fields(choice.get("delta"))
        self._is_refusal = self._is_refusal or bool(text(delta.get("refusal")))
        if finish_reason := text(choice.get("finish_reason")):
            self._finish_reason = REFUSAL if self._is_refusal else finish_reason
        self._text.append(text(delta.get("content")) or text(delta.get("refusal")) or "")
        for call in map(fields, items(delta.get("tool_calls"))):
            function = fields(call.get("function"))
            index, call_id = identifier(call.get("index")), identifier(call.get("id"))
            request = self._requests_by_index.get(index)
            # Gemini gives all of its calls the same index, or none, so a new id opens one too.
            is_named = call_id and function.get("name")
            if request is None or (is_named and request.id not in (None, call_id)):
                request = self._start_request(index, None, "")
            request.id = request.id or call_id
            request.name = request.name or text(function.get("name")) or ""
            request.arguments.append(text(function.get("arguments")) or "")

    def _add_responses_event(self, event: Mapping[str, Any]) -> None:
        """Add a Responses event.

        The last one holds the whole response, so the others matter only if the stream ends early.
        """
        kind, item = event["type"], fields(event.get("item"))
        if kind == "response.output_text.delta":
            self._text.append(text(event.get("delta")) or "")
        elif kind == "response.output_item.done":
            for call in parse_item(item).requests:
                self._requests.append(_PartialRequest(call.id, call.name, [call.arguments]))
        elif kind in ("response.completed", "response.incomplete", "response.failed"):
            self._final_reply = parse_response(event.get("response"))

    def _add_anthropic_event(self, event: Mapping[str, Any]) -> None:
        block, delta = fields(event.get("content_block")), fields(event.get("delta"))
        index = identifier(event.get("index"))
        if event["type"] == "content_block_start":
            kind = text(block.get("type")) or ""
            if kind == "tool_use" or kind in hosted.ANTHROPIC_CALLS:
                self._start_request(
                    index, identifier(block.get("id")), text(block.get("name")) or ""
                )
            elif kind == "redacted_thinking":
                self._reasoning[index].signature = chat.REDACTED + (text(block.get("data")) or "")
            elif kind.endswith(hosted.ANTHROPIC_RESULT_SUFFIX):
                self._hosted_results += chat.parse_content([block])
        if index in self._requests_by_index:
            self._requests_by_index[index].arguments.append(text(delta.get("partial_json")) or "")
        self._text.append(text(delta.get("text")) or "")
        if thinking := text(delta.get("thinking")):
            self._reasoning[index].content.append(thinking)
        if signature := text(delta.get("signature")):
            self._reasoning[index].signature += signature
        self._finish_reason = text(delta.get("stop_reason")) or self._finish_reason
