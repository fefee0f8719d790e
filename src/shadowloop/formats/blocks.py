"""A prompt as turns of content blocks, in the form that Anthropic's API and Bedrock's demand.

Both want the user and the assistant to alternate, every tool call to be answered at the start of
the next turn, and no blank text. The blocks are Anthropic's, which `bedrock` then renames.
"""

import itertools
import re
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shadowloop.formats import chat
from shadowloop.formats.cache_points import Block, Point, place_points
from shadowloop.formats.requests import EARLIER_REASONING, SYSTEM_ROLES, OutgoingPrompt
from shadowloop.formats.values import CUT_MARK, fields, items, json_text, parse_json
from shadowloop.records.base import derive_id
from shadowloop.records.messages import Image, Part, Reasoning, Text, ToolRequest, ToolResult
from shadowloop.records.privacy import contains_mask

_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_DATA_URL = re.compile(r"data:([^;,]*)[^,]*;base64,")
_COMBINATORS = ("anyOf", "oneOf", "allOf")
_UNENFORCED_KEYWORDS = (
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "minItems", "maxItems", "uniqueItems"),
)


class Dialect(NamedTuple):
    """What one model on one API takes."""

    is_recorded_api: bool
    """Whether the reference used this API, which has therefore accepted the history's form."""
    reasoning: bool
    system_turns: bool
    prefill: bool
    strict: bool
    image_urls: bool = True
    tool_blocks: bool = True


class Conversation(NamedTuple):
    """The tools, instructions and turns of a request."""

    tools: list[Block]
    system: list[Block]
    turns: list[Block]

    @property
    def can_think(self) -> bool:
        """Whether thinking with a budget is allowed: a turn in progress must have begun with it."""
        opening = None
        for turn in reversed(self.turns):
            if turn["role"] == "assistant":
                opening = turn["content"][0]
            elif turn["role"] == "user" and turn["content"][0]["type"] != "tool_result":
                break
        is_prefill = self.turns[-1]["role"] == "assistant"
        return not is_prefill and (opening is None or "thinking" in opening["type"])


def dump_conversation(
    prompt: OutgoingPrompt, dialect: Dialect, points: Sequence[Point]
) -> Conversation:
    """Return a prompt's tools, instructions and turns, with these cache points."""
    tools = [_dump_tool(tool, prompt, dialect) for tool in prompt.tools if dialect.tool_blocks]
    system: list[Block] = []
    places: dict[str | int, Sequence[Block]] = {"tools": tools, "system": system}
    turns: list[Block] = []
    for position, message in enumerate(prompt.messages, -len(prompt.messages)):
        role = "assistant" if message.role == "assistant" else "user"
        blocks = [_dump_part(part, role, prompt, dialect) for part in message.parts]
        if message.role in SYSTEM_ROLES and len(places) == 2:
            system += _only_text(blocks, prompt)
            continue
        if message.role in SYSTEM_ROLES and dialect.system_turns:
            role = "system"
        elif message.role in SYSTEM_ROLES:
            prompt.leave_out("the system role of later messages")
        if message.name and message.role != "tool":
            prompt.leave_out("the names of speakers")
        places[position] = blocks
        sent = [block for block in blocks if block]
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += sent
        elif sent or role == "user":
            turns.append({"role": role, "content": sent})
    _close_ends(turns, prompt, dialect)
    _pair_calls(turns)
    for turn in turns:
        turn["content"] = turn["content"] or [text_block("(empty)")]
    place_points(points, places)
    return Conversation(tools, [block for block in system if block], turns)


def text_block(content: str) -> Block:
    """Return a block of text."""
    return {"type": "text", "text": content}


def tool_name(name: str, prompt: OutgoingPrompt) -> str:
    """Return a name that both APIs accept. The prompt remembers one that had to change."""
    if _NAME.fullmatch(name):
        return name
    renamed = f"{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:57]}_{derive_id(name)[:6]}"
    prompt.tool_names[renamed] = name
    return renamed


def closed_schema(schema: Any) -> Any:
    """Return a JSON schema in the subset that these APIs can enforce.

    Objects are closed, and a limit that cannot be enforced is stated in the description.
    """
    if isinstance(schema, list):
        return [closed_schema(inner) for inner in schema]
    if not isinstance(schema, Mapping):
        return schema
    closed = {"anyOf" if key == "oneOf" else key: value for key, value in schema.items()}
    for key in closed.keys() & {"properties", "$defs", "definitions"}:
        closed[key] = {name: closed_schema(inner) for name, inner in fields(closed[key]).items()}
    for key in closed.keys() & {"items", *_COMBINATORS}:
        closed[key] = closed_schema(closed[key])
    if limits := {key: closed.pop(key) for key in _UNENFORCED_KEYWORDS if key in closed}:
        closed["description"] = f"{closed.get('description', '')} {json_text(limits)}".strip()
    if closed.get("type") == "object" or "properties" in closed:
        closed["additionalProperties"] = False
    return closed


def _dump_tool(tool: Mapping[str, Any], prompt: OutgoingPrompt, dialect: Dialect) -> Block:
    schema = {**(fields(tool.get("parameters")) or {"properties": {}}), "type": "object"}
    if any(key in schema for key in _COMBINATORS) and not dialect.is_recorded_api:
        prompt.leave_out("alternatives at the top of a tool's schema")
        options = [fields(one) for key in _COMBINATORS for one in items(schema.pop(key, None))]
        properties = [fields(one.get("properties")) for one in (*options, schema)]
        schema["properties"] = {name: inner for some in properties for name, inner in some.items()}
    dumped: Block = {"name": tool_name(tool["name"], prompt), "input_schema": schema}
    if tool.get("description"):
        dumped["description"] = tool["description"]
    if tool.get("strict") and dialect.strict:
        closed = schema if dialect.is_recorded_api else closed_schema(schema)
        dumped |= {"strict": True, "input_schema": closed}
    elif tool.get("strict"):
        prompt.leave_out("strict")
    return dumped


def _dump_part(part: Part, role: str, prompt: OutgoingPrompt, dialect: Dialect) -> Block:
    """Return a part as a block, which is empty if the part is not sent."""
    if isinstance(part, Text):
        if part.phase:
            prompt.leave_out("phase")
        return text_block(part.content) if part.content.strip() else {}
    if isinstance(part, Reasoning):
        return _dump_reasoning(part, prompt, dialect.reasoning and role == "assistant")
    if isinstance(part, Image):
        return _dump_image(part, role, prompt, dialect)
    if isinstance(part, ToolRequest):
        if not dialect.tool_blocks or role != "assistant":
            prompt.leave_out("the form of earlier tool calls")
            return text_block(f"[Called the tool {part.name} with {part.arguments}]")
        arguments = parse_json(part.arguments.strip() or "{}")
        if not isinstance(arguments, dict):
            prompt.leave_out("the form of arguments that are not a JSON object")
            arguments = {"invalid_arguments": part.arguments}
        name = tool_name(part.name, prompt)
        return {"type": "tool_use", "id": part.id, "name": name, "input": arguments}
    if isinstance(part, ToolResult):
        if not dialect.tool_blocks or role != "user":
            return _result_as_text(part.content)
        block: Block = {"type": "tool_result", "tool_use_id": part.id, "content": part.content}
        if part.failed:
            block |= {
                "is_error": True,
                "content": part.content if part.content.strip() else "Error",
            }
        return block
    prompt.leave_out(part.type)
    return {}


def _dump_reasoning(part: Reasoning, prompt: OutgoingPrompt, is_accepted: bool) -> Block:
    """The API refuses reasoning whose text was masked or cut, since the signature covers it."""
    sealed = f"{part.content}{part.signature}"
    is_altered = contains_mask(sealed) or CUT_MARK in sealed
    if not (is_accepted and part.signature) or is_altered or EARLIER_REASONING in prompt.refused:
        prompt.leave_out(EARLIER_REASONING)
        return {}
    if part.signature.startswith(chat.REDACTED):
        return {"type": "redacted_thinking", "data": part.signature.removeprefix(chat.REDACTED)}
    return {"type": "thinking", "thinking": part.content, "signature": part.signature}


def _dump_image(image: Image, role: str, prompt: OutgoingPrompt, dialect: Dialect) -> Block:
    inline = _DATA_URL.match(image.url)
    media_type = inline[1].lower().replace("/jpg", "/jpeg") if inline else None
    if role == "user" and inline and media_type in _IMAGE_TYPES:
        source = {"type": "base64", "media_type": media_type, "data": image.url[inline.end() :]}
    elif role == "user" and dialect.image_urls and image.url.startswith(("http:", "https:")):
        source = {"type": "url", "url": image.url}
    else:
        prompt.leave_out("an image")
        return {}
    return {"type": "image", "source": source}


def _only_text(blocks: Sequence[Block], prompt: OutgoingPrompt) -> list[Block]:
    if any(block and "text" not in block for block in blocks):
        prompt.leave_out("what is not text in the instructions")
    return [block if "text" in block else {} for block in blocks]


def _result_as_text(content: str) -> Block:
    return text_block(f"[The tool returned: {content}]")


def _close_ends(turns: list[Block], prompt: OutgoingPrompt, dialect: Dialect) -> None:
    """Make the user speak first and last. Only these APIs continue a last turn of the model's."""
    if not turns or turns[0]["role"] != "user":
        turns.insert(0, {"role": "user", "content": [text_block("(The conversation begins.)")]})
    if turns[-1]["role"] != "assistant":
        return
    last = turns[-1]["content"][-1]
    if any(block["type"] == "tool_use" for block in turns[-1]["content"]):
        turns.append({"role": "user", "content": []})
    elif dialect.prefill and "text" in last:
        last["text"] = last["text"].rstrip()
    else:
        turns.append({"role": "user", "content": [text_block("(Continue.)")]})
        if prompt.recorded_api in ("anthropic", "bedrock"):
            prompt.leave_out("prefill")


def _pair_calls(turns: list[Block]) -> None:
    """Give each call an id of its own, and one result at the start of the next turn."""
    used: set[str] = set()
    for position, (before, turn) in enumerate(itertools.pairwise([{"content": []}, *turns])):
        unanswered: dict[str, deque[str]] = defaultdict(deque)
        for index, call in enumerate(before["content"]):
            if call["type"] == "tool_use":
                recorded = call["id"]
                if recorded in used or not _NAME.fullmatch(recorded):
                    call["id"] = f"call_{derive_id(recorded)[:8]}_{position}_{index}"
                used.add(call["id"])
                unanswered[recorded].append(call["id"])
        results, others = [], []
        for block in turn["content"]:
            if block["type"] == "tool_result" and unanswered[block["tool_use_id"]]:
                block["tool_use_id"] = unanswered[block["tool_use_id"]].popleft()
                results.append(block)
                continue
            if block["type"] == "tool_result":
                content = block["content"]
                block.clear()  # A cache point finds the block by its identity.
                block |= _result_as_text(content)
            others.append(block)
        missing = [
            {"type": "tool_result", "tool_use_id": call_id, "content": "(No result.)"}
            for call_id in itertools.chain(*unanswered.values())
        ]
        turn["content"] = [*results, *missing, *others]
