"""Reading a list of messages, in the form of whichever API or SDK held it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, Literal

from shadowloop.formats import apis, bedrock, chat, genai, hosted, langchain, vercel
from shadowloop.formats.usage import parse_usage
from shadowloop.formats.values import fields, items, json_text, text
from shadowloop.records.errors import InputError
from shadowloop.records.messages import Message, Opaque, Usage, estimate_tokens
from shadowloop.server.facts.chats import ChatEntry, entry_of
from shadowloop.server.facts.transcripts import Transcript, parse_time_ns

Shape = Literal["langchain", "vercel", "genai", "gemini", "responses", "bedrock", "chat"]
"""The forms of messages. Anthropic's count as "chat", since one parser reads both."""

_ITEM_ENDINGS = ("_call", "_call_output")
_RESPONSES_BLOCKS = ("input_text", "output_text", "input_image", "input_file")
_GENAI_PARTS = ("tool_call", "tool_call_response")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_CAMEL_KEYS = {"toolcalls": "tool_calls", "toolcallid": "tool_call_id"}
_ROLE_NAMES = {"human": "user", "ai": "assistant", "model": "assistant"}
_ARGUMENT_KEYS = ("args", "arguments", "input", "parameters")
_LONE_BLOCKS = ("text", "image", "image_url", "tool_use", "tool_result")
_CALL_KEYS = ("tool_calls", "function_call")
_TEXT_KEYS = ("text", "message", "value", "body", "blocks", "items", "contents")
_LOOKS_LIKE_A_CALL = re.compile(r"(?i)(tool|function)[ _-]?(call|use|request|invocation)")


def is_message(value: object) -> bool:
    """Return whether a value is a message in any form, or an item of the Responses API."""
    message = fields(value)
    if "role" in message:
        return any(key in message for key in ("content", "parts", "tool_calls"))
    return message.keys() == {"parts"} or langchain.is_message(message) or _is_item(message)


def is_message_list(value: object) -> bool:
    """Return whether a value is a list that begins with a message."""
    return any(map(is_message, items(value)[:1]))


def shape_of(raw: Sequence[object]) -> Shape:
    """Return the form of a list of messages."""
    for message in map(fields, raw):
        blocks = [fields(block) for block in items(message.get("content"))]
        if "type" in message and langchain.is_message(message):
            return "langchain"
        if any(map(_is_genai_part, map(fields, items(message.get("parts"))))):
            return "genai"
        if vercel.is_message(message):
            return "vercel"
        if message.get("parts"):
            return "gemini"
        if _is_item(message) or any(block.get("type") in _RESPONSES_BLOCKS for block in blocks):
            has_chat_tools = any(fields(one).get("role") == "tool" for one in raw)
            return "chat" if has_chat_tools else "responses"
        if any(map(bedrock.is_block, blocks)):
            return "bedrock"
    return "chat"


def tidied(raw: object) -> object:
    """Return a chat message with its keys, role, content and calls as the API spells them."""
    if not isinstance(raw, dict):
        return raw
    keys = [key.strip().lower() for key in raw]
    message = dict(zip(map(_CAMEL_KEYS.get, keys, keys), raw.values(), strict=True))
    if role := text(message.get("role")):
        role = role.strip().lower()
        message["role"] = _ROLE_NAMES.get(role, role)
    content = message.get("content")
    if isinstance(content, dict) and role not in ("tool", "function"):
        is_block = content.get("type") in _LONE_BLOCKS
        message["content"] = [content] if is_block else json_text(content)
    additional = fields(message.get("additional_kwargs"))
    message |= {
        key: additional[key] for key in _CALL_KEYS if key in additional and not message.get(key)
    }
    if calls := items(message.get("tool_calls")):
        message["tool_calls"] = list(map(_as_chat_call, calls))
    return message


def chat_entries(raw: Sequence[object], messages: Sequence[Message]) -> list[ChatEntry]:
    """Return the messages parsed from `raw`, each with the time, usage and model beside it."""
    checked = Transcript.model_validate({"messages": list(map(_without_custom_calls, raw))})
    entries = list(map(entry_of, messages, checked.messages))
    for number, (entry, message) in enumerate(zip(entries, map(fields, raw), strict=True), start=1):
        if key := _unread_key(message, entry.message):
            raise InputError(
                f"message {number} has its text or its tool calls under an unknown key "
                f"({key[:60]!r}); write it as its API does"
            )
        entry.model, entry.usage = text(message.get("model")), apis.usage_in(message)
        entry.finish_reason = entry.finish_reason or text(message.get("stop_reason"))
    return entries


def sdk_entries(raw: Sequence[object], shape: Shape) -> Iterator[ChatEntry]:
    """Yield the messages of LangChain, the Vercel AI SDK or the GenAI conventions."""
    earlier_tokens = 0
    for index, message in enumerate(map(fields, raw)):
        if shape == "langchain" and langchain.is_message(message):
            reply = langchain.parse_reply(message)
            assert reply.message is not None
            yield ChatEntry(reply.message, None, reply.model, reply.usage, reply.finish_reason)
        elif message.get("role") not in (*_ROLES, "data"):
            raise InputError(f'"messages[{index}]" is no message of the kind that the others are')
        elif shape == "vercel":
            entries = _vercel_entries(message, earlier_tokens)
            earlier_tokens += estimate_tokens([entry.message for entry in entries])
            yield from entries
        else:
            yield ChatEntry((genai if shape == "genai" else chat).parse_message(message))


def as_function_item(item: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return an item of the Responses API, with a built-in tool's call as a function's.

    The codec does not read the calls that a client makes for these tools, such as `local_shell`,
    since they cannot be sent again. They are tool calls of the run all the same.
    """
    kind = text(item.get("type")) or ""
    if kind.startswith(("function_", "custom_tool_")) or kind in hosted.HOSTED_TOOLS:
        return item
    call_id = item.get("call_id") or item.get("id")
    if kind.endswith("_call"):
        given = (item.get(key) for key in ("arguments", "action", "actions", "operation"))
        call = {"name": kind.removesuffix("_call"), "arguments": next(filter(None, given), None)}
        return {"type": "function_call", "call_id": call_id, **call}
    if kind.endswith("_output"):
        output = item.get("output", item.get("tools"))
        return {"type": "function_call_output", "call_id": call_id, "output": output}
    return item


def check_roles(raw: Sequence[object], also: Sequence[str] = ()) -> None:
    """Raise `InputError` for a role that a lenient codec would take for the user's."""
    for number, message in enumerate(map(fields, raw), start=1):
        role = str(message.get("role") or "user")
        if role not in (*_ROLES, *also):
            raise InputError(f"message {number} has an unknown role ({role[:60]!r})")


def check_calls_are_read(entries: Sequence[ChatEntry]) -> None:
    """Raise `InputError` if a model's message holds a tool call in a form that is not known."""
    for number, entry in enumerate(entries, start=1):
        for part in entry.message.parts if entry.message.role == "assistant" else ():
            if isinstance(part, Opaque) and _LOOKS_LIKE_A_CALL.search(part.type):
                raise InputError(
                    f"message {number} has a tool call in an unknown form ({part.type[:60]!r}); "
                    "write it as its API does"
                )


def _unread_key(raw: Mapping[str, Any], message: Message) -> str | None:
    """Return a key that seems to hold the text or the calls which the parsed message lacks."""
    lacks_calls = message.role == "assistant" and not message.requests
    for key, value in raw.items():
        is_calls = isinstance(value, (list, dict)) and _LOOKS_LIKE_A_CALL.search(key)
        if value and (
            (lacks_calls and is_calls)
            or (key in _TEXT_KEYS and "content" not in raw and not message.parts)
        ):
            return key
    return None


def _as_chat_call(call: object) -> object:
    """Return a call that has its name at the top, as LangChain's has, in the chat API's form."""
    if not isinstance(call, dict) or "function" in call or "name" not in call:
        return call
    key = next((key for key in _ARGUMENT_KEYS if key in call), None)
    if key is None:
        return call
    return {"id": call.get("id"), "function": {"name": call["name"], "arguments": call[key]}}


def _is_item(value: Mapping[str, Any]) -> bool:
    kind = text(value.get("type")) or ""
    if kind == "reasoning":
        return "summary" in value
    return kind.endswith(_ITEM_ENDINGS) and ("call_id" in value or kind in hosted.HOSTED_TOOLS)


def _is_genai_part(part: Mapping[str, Any]) -> bool:
    return part.get("type") in _GENAI_PARTS or (part.get("type") == "text" and "content" in part)


def _without_custom_calls(message: object) -> object:
    if not (isinstance(message, dict) and isinstance(message.get("tool_calls"), list)):
        return message
    calls = [call for call in message["tool_calls"] if "custom" not in fields(call)]
    return message | {"tool_calls": calls}


def _vercel_entries(message: Mapping[str, Any], earlier_tokens: int) -> list[ChatEntry]:
    entries = [ChatEntry(parsed) for parsed in vercel.parse_messages(message)]
    metadata = fields(message.get("metadata"))
    steps = [entry for entry in entries if entry.is_step]
    created = None if steps else message.get("createdAt")  # It does not say when a reply ended.
    for entry in entries[-1:]:
        entry.time_ns = parse_time_ns(message.get("timestamp") or created)
    for step in steps:
        step.model = text(metadata.get("model") or metadata.get("modelId"))
    stated = metadata.get("totalUsage") or message.get("usage") or metadata.get("usage")
    usage = vercel.parse_usage(stated) or parse_usage(stated)
    if len(steps) == 1:
        steps[0].usage = usage
    elif steps and usage:
        _share_usage(usage, entries, earlier_tokens)
    return entries


def _share_usage(total: Usage, entries: Sequence[ChatEntry], earlier_tokens: int) -> None:
    """Divide a total among the steps, by the sizes of their prompts and their replies."""
    sizes = [estimate_tokens([entry.message]) + 1 for entry in entries]
    before = list(accumulate(sizes, initial=earlier_tokens + 1))
    steps = [index for index, entry in enumerate(entries) if entry.is_step]
    # What the messages do not explain is the system prompt and the tools, which every step has.
    unseen = max(0, (total.input_tokens or 0) - sum(before[at] for at in steps)) // len(steps)
    prompts, replies = [before[at] + unseen for at in steps], [sizes[at] for at in steps]

    # Each kind of token is divided by itself, so that no step has a part greater than its whole.
    cached, thought = total.cache_read_tokens + total.cache_write_tokens, total.reasoning_tokens
    fresh = _divide((total.input_tokens or 0) - cached, prompts)
    read = _divide(total.cache_read_tokens, prompts)
    written = _divide(total.cache_write_tokens, prompts)
    said = _divide((total.output_tokens or 0) - (thought or 0), replies)
    reasoned = _divide(thought or 0, replies)
    details = {
        unit: _divide(number, replies if unit.startswith("output") else prompts)
        for unit, number in (total.details or {}).items()
    }
    for n, at in enumerate(steps):
        entries[at].is_share = True
        entries[at].usage = replace(
            total,
            input_tokens=total.input_tokens and fresh[n] + read[n] + written[n],
            output_tokens=total.output_tokens and said[n] + reasoned[n],
            cache_read_tokens=read[n],
            cache_write_tokens=written[n],
            reasoning_tokens=thought and reasoned[n],
            details={unit: shares[n] for unit, shares in details.items()} or None,
            stated_usd=total.stated_usd and total.stated_usd / len(steps),
            side_calls=() if n else total.side_calls,
        )


def _divide(number: int, weights: Sequence[int]) -> list[int]:
    """Return whole shares in proportion to the weights, which add up to the number."""
    whole = sum(weights)
    bounds = (number * weight // whole for weight in accumulate(weights, initial=0))
    return [end - start for start, end in pairwise(bounds)]
