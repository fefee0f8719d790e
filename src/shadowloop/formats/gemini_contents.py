"""The messages of the Gemini API, which calls them contents.

Gemini seals a model's part with a thought signature. That is recorded as a `Reasoning` without
text, just before the part that it seals.
"""

import base64
import mimetypes
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import groupby, takewhile
from typing import Any

from shadowloop.formats.requests import EARLIER_REASONING, SYSTEM_ROLES, OutgoingPrompt
from shadowloop.formats.values import fields, identifier, items, json_text, parse_json, text
from shadowloop.records.base import derive_id
from shadowloop.records.messages import (
    Image,
    Message,
    Opaque,
    Part,
    Reasoning,
    Text,
    ToolRequest,
    ToolResult,
)

Json = dict[str, Any]

UNSIGNED = "skip_thought_signature_validator"
"""Google's stand-in for the signature of a call that another model made."""

_ROLES = {"model": "assistant", "assistant": "assistant", "system": "system"}
_PART_LABELS = {"thought", "thoughtSignature", "partMetadata"}
_PUBLIC_URL = re.compile(r"https?://(?!generativelanguage\.googleapis\.com/)")
_DATA_URL = re.compile(r"data:([^;,]*)[^,]*;base64,")
_BASE64 = re.compile(r"[\w+/-]+={0,2}", re.ASCII)
_TOOL_NAME = re.compile(r"[A-Za-z_][\w.:-]{0,127}", re.ASCII)
_MADE_UP_ID = re.compile(r"call(_\d+){2,3}")  # As `with_call_ids` makes them.
_CHECKS_NO_SIGNATURES = re.compile(r"gemini-[12]\.|gemma")
_FILLER = "."


def camel_fields(value: object) -> Json:
    """Return the fields that are set, under their names in camelCase. The API takes both."""
    return {camel_case(name): item for name, item in fields(value).items() if item is not None}


@lru_cache(maxsize=1024)
def camel_case(name: object) -> str:
    """Return a field's name as the REST API writes it."""
    return re.sub(r"(?<=[a-z0-9])_([a-z])", lambda found: found[1].upper(), str(name))


def as_list(value: object) -> Sequence[Any]:
    """Return the items of a repeated field, for which the API also takes a single value."""
    return value if isinstance(value, (list, tuple)) else () if value is None else [value]


def as_contents(given: object) -> list[object]:
    """Return the contents of a request. The client also takes bare parts, and groups them."""
    contents: list[object] = []
    for role, group in groupby(as_list(given), _role_of_bare_part):
        listed = list(group)
        contents += [{"role": role, "parts": listed}] if role else listed
    return contents


def parse_contents(raw: Sequence[object]) -> tuple[Message, ...]:
    """Return the messages of a history.

    The client's chats keep each chunk of a streamed reply as a content, and those are joined.
    """
    messages: list[Message] = []
    for (role, are_results), group in groupby(map(_role_and_parts, raw), _kind_of_content):
        contents = [parts for _, parts in group]
        if role == "assistant":
            messages.append(Message(role, join_chunks(map(parse_parts, contents))))
            continue
        if are_results:
            contents = [[part for parts in contents for part in parts]]
        for parts in contents:
            calls = messages[-1].requests if messages else ()
            messages.append(Message(role, parse_parts(_matched(parts, calls))))
    return tuple(messages)


def parse_parts(raw: object) -> tuple[Part, ...]:
    """Return a content's parts. A part of an unknown kind becomes `Opaque`."""
    return tuple(part for each in as_list(raw) for part in _parse_part(_part_fields(each)))


def join_chunks(chunks: Iterable[Sequence[Part]]) -> tuple[Part, ...]:
    """Return the parts of a streamed reply, with the text that chunks split put together."""
    runs: list[list[Any]] = []
    for chunk in chunks:
        for index, part in enumerate(chunk):
            if runs and not index and _continues(runs[-1][-1], part):
                runs[-1].append(part)
            else:
                runs.append([part])
    return tuple(
        replace(run[0], content="".join(part.content for part in run)) if run[1:] else run[0]
        for run in runs
    )


def dump_contents(prompt: OutgoingPrompt) -> tuple[list[Json], list[Json]]:
    """Return the parts of the system instruction, and the contents.

    The API wants the user to speak first and last, and a turn of calls to be followed by one turn
    with a response to each.
    """
    messages = prompt.messages
    start = len(list(takewhile(_is_instruction, messages)))
    system = [part for message in messages[:start] for part in _dump_parts(message.parts, prompt)]
    contents: list[Json] = []
    calls: list[ToolRequest] = []
    for is_model, group in groupby(_turns(messages[start:], prompt), lambda turn: turn[0]):
        turns = [parts for _, parts in group]
        if is_model:
            parts = [part for turn in turns for part in turn]
            calls = [part for part in parts if isinstance(part, ToolRequest)]
            contents.append({"role": "model", "parts": _dump_parts(parts, prompt)})
        else:
            contents += _dump_user_turns(turns, calls, prompt)
            calls = []
    contents += _dump_user_turns([], calls, prompt)

    if not contents or any("functionCall" in part for part in contents[0]["parts"]):
        contents.insert(0, {"role": "user", "parts": [{"text": _FILLER}]})
    if contents[-1]["role"] == "model" and prompt.recorded_api != "gemini":
        prompt.leave_out("a reply that is already begun")
        contents.append({"role": "user", "parts": [{"text": _FILLER}]})
    if not _CHECKS_NO_SIGNATURES.search(prompt.model):
        _mark_unsigned_calls(contents)
    return system, contents


def dump_name(name: str, prompt: OutgoingPrompt) -> str:
    """Return a name for a tool that the API accepts, which is its own if possible."""
    if _TOOL_NAME.fullmatch(name):
        return name
    renamed = f"_{re.sub(r'[^A-Za-z0-9_]', '_', name)[:56]}_{derive_id(name)[:6]}"
    prompt.tool_names[renamed] = name
    return renamed


def _role_of_bare_part(value: object) -> str | None:
    given = fields(value)
    if isinstance(value, list) or "parts" in given or "role" in given:
        return None
    return "model" if given.get("function_call") or given.get("functionCall") else "user"


def _part_fields(raw: object) -> Json:
    return {"text": raw} if isinstance(raw, str) else camel_fields(raw)


def _role_and_parts(raw: object) -> tuple[str, list[Json]]:
    content = {"parts": raw} if isinstance(raw, list) else fields(raw)
    role = _ROLES.get(str(content.get("role")).lower(), "user")
    return role, [_part_fields(part) for part in as_list(content.get("parts"))]


def _kind_of_content(content: tuple[str, list[Json]]) -> tuple[str, bool]:
    role, parts = content
    if parts and all("functionResponse" in part for part in parts):
        return "user", True
    return role, False


def _matched(parts: list[Json], calls: Sequence[ToolRequest]) -> list[Json]:
    """Return the parts with each function response under its call's id, in the calls' order.

    Gemini matches them by name, but a recorded result has only its id or else its place.
    """
    waiting = dict(enumerate(calls))
    placed: list[tuple[int, Json]] = []
    for part in parts:
        response = fields(part.get("functionResponse"))
        place = None
        for key in ("id", "name") if response else ():
            if place is None and (wanted := response.get(key)):
                place = next((n for n in waiting if getattr(waiting[n], key) == wanted), None)
        if place is not None:
            part = {**part, "functionResponse": {**response, "id": waiting.pop(place).id}}
        placed.append((len(calls) if place is None else place, part))
    if any(call.id is None for call in calls):
        placed.sort(key=lambda entry: entry[0])
    return [part for _, part in placed]


def _parse_part(part: Json) -> Iterator[Part]:
    signature = _base64(part.get("thoughtSignature"))
    if part.get("thought") and "text" in part:
        yield Reasoning(text(part["text"]) or "", signature)
        return
    if signature:
        yield Reasoning("", signature)
    if call := fields(part.get("functionCall")):
        arguments = json_text(call.get("args") or {})
        yield ToolRequest(identifier(call.get("id")), text(call.get("name")) or "", arguments)
    elif result := fields(part.get("functionResponse")):
        response = result.get("response")
        content = json_text({} if response is None else response)
        yield ToolResult(identifier(result.get("id")), content, bool(fields(response).get("error")))
        if result.get("parts"):
            yield Opaque("tool result with media")
    elif "text" in part:
        yield Text(text(part["text"]) or "")
    elif media := camel_fields(part.get("inlineData") or part.get("fileData")):
        yield _parse_media(media)
    elif kinds := [kind for kind in part if kind not in _PART_LABELS]:
        yield _parse_hosted(part) or Opaque(kinds[0])


def _parse_media(media: Json) -> Part:
    kind, url = text(media.get("mimeType")) or "file", text(media.get("fileUri")) or ""
    if not kind.startswith("image/"):
        return Opaque(kind)
    if data := _base64(media.get("data")):
        return Image(f"data:{kind};base64,{data.replace('-', '+').replace('_', '/')}")
    # Only the live agent's account can read an uploaded file.
    return Image(url) if _PUBLIC_URL.match(url) else Opaque("uploaded image")


def _parse_hosted(part: Json) -> Part | None:
    """Return the call or the result of a tool that Google ran."""
    if code := fields(part.get("executableCode")):
        arguments = json_text({"code": code.get("code")})
        return ToolRequest(identifier(code.get("id")), "code_execution", arguments)
    if result := fields(part.get("codeExecutionResult")):
        failed = result.get("outcome") not in (None, "OUTCOME_OK")
        return ToolResult(identifier(result.get("id")), text(result.get("output")) or "", failed)
    if call := camel_fields(part.get("toolCall")):
        name = text(call.get("toolName")) or (text(call.get("toolType")) or "").lower()
        return ToolRequest(identifier(call.get("id")), name, json_text(call.get("args", {})))
    if result := camel_fields(part.get("toolResponse")):
        return ToolResult(identifier(result.get("id")), json_text(result.get("response", "")))
    return None


def _base64(value: object) -> str | None:
    """Return bytes as the client sends them. On the wire they are text already."""
    return base64.urlsafe_b64encode(value).decode() if isinstance(value, bytes) else text(value)


def _continues(last: Part, part: Part) -> bool:
    if isinstance(last, Reasoning) and isinstance(part, Reasoning):
        return not (last.signature or part.signature)
    return isinstance(last, Text) and isinstance(part, Text)


def _is_instruction(message: Message) -> bool:
    return message.role in SYSTEM_ROLES and all(isinstance(part, Text) for part in message.parts)


def _turns(
    messages: Sequence[Message], prompt: OutgoingPrompt
) -> Iterator[tuple[bool, list[Part]]]:
    """Yield the parts of each turn that has any to send, and whether they are the model's."""
    for message in messages:
        if message.role in SYSTEM_ROLES:
            prompt.leave_out("the role of a later system message")
        if message.name and message.role != "tool":
            prompt.leave_out("the names of speakers")
        is_model = message.role == "assistant"
        kept = [part for part in message.parts if is_model or not isinstance(part, ToolRequest)]
        for by_model, group in groupby(kept, lambda part: not isinstance(part, ToolResult)):
            parts = list(group)
            if not by_model or _dump_parts(parts, prompt):
                yield by_model and is_model, parts


def _dump_user_turns(
    turns: list[list[Part]], calls: list[ToolRequest], prompt: OutgoingPrompt
) -> list[Json]:
    """Return the responses to the model's calls as one content, and then what the user said."""
    results: dict[str | None, list[ToolResult]] = {}
    for part in (part for turn in turns for part in turn):
        if isinstance(part, ToolResult):
            results.setdefault(part.id, []).append(part)
    responses = []
    for call in calls:
        result = results[call.id].pop(0) if results.get(call.id) else ToolResult(call.id, "")
        response = {**_id_of(call, prompt), "name": dump_name(call.name, prompt)}
        response["response"] = _dump_result(result, prompt)
        responses.append({"functionResponse": response})
    unasked: list[Part] = [Text(result.content) for rest in results.values() for result in rest]
    if unasked:
        prompt.leave_out("the role of a tool result without a call")
    dumped = [responses, *(_dump_parts(turn, prompt) for turn in [unasked, *turns])]
    if turns and not any(dumped):
        dumped = [[{"text": _FILLER}]]
    return [{"role": "user", "parts": parts} for parts in dumped if parts]


def _dump_result(result: ToolResult, prompt: OutgoingPrompt) -> Json:
    value = parse_json(result.content)
    # Gemini takes a `$ref` in a response for the name of an attachment.
    has_reference = prompt.recorded_api != "gemini" and '"$ref"' in result.content
    if isinstance(value, dict) and not has_reference and ("error" in value or not result.failed):
        return value
    return {"error" if result.failed else "output": result.content}


def _dump_parts(parts: Sequence[Part], prompt: OutgoingPrompt) -> list[Json]:
    dumped: list[Json] = []
    seal: Json = {}
    for part in parts:
        if isinstance(part, Reasoning):
            # In a replay no API is recorded, and the signatures are the model's own.
            is_own = prompt.recorded_api == "gemini" or not (prompt.recorded_api or part.content)
            if not is_own or EARLIER_REASONING in prompt.refused:
                prompt.leave_out(EARLIER_REASONING)
                continue
            dumped += [{"text": "", **seal}] if seal else []
            # Masking or a size limit can spoil a signature, and the API would refuse that.
            seal = {"thoughtSignature": part.signature} if part.signature else {}
            if seal and not _BASE64.fullmatch(seal["thoughtSignature"]):
                prompt.leave_out(EARLIER_REASONING)
                seal = {}
            if not part.content:
                continue
            dumped.append({"text": part.content, "thought": True, **seal})
        elif isinstance(part, Text):
            if part.phase:
                prompt.leave_out("phase")
            if part.content or seal:
                dumped.append({"text": part.content, **seal})
        elif isinstance(part, ToolRequest):
            dumped.append({"functionCall": _dump_call(part, prompt), **seal})
        elif isinstance(part, Image):
            dumped.append(_dump_image(part, prompt) | seal)
        seal = {}
    return dumped + [{"text": "", **seal}] * bool(seal)


def _dump_call(call: ToolRequest, prompt: OutgoingPrompt) -> Json:
    arguments = parse_json(call.arguments or "{}")
    if not isinstance(arguments, dict):
        prompt.leave_out("arguments that are not a JSON object")
        arguments = {}
    return {**_id_of(call, prompt), "name": dump_name(call.name, prompt), "args": arguments}


def _id_of(call: ToolRequest, prompt: OutgoingPrompt) -> Json:
    """Return a call's id only if Gemini gave it, since some of its endpoints refuse the field."""
    is_own = prompt.recorded_api == "gemini" and not _MADE_UP_ID.fullmatch(call.id or "")
    return {"id": call.id} if is_own else {}


def _dump_image(image: Image, prompt: OutgoingPrompt) -> Json:
    if image.detail not in (None, "auto"):
        prompt.leave_out("the detail of images")
    if inline := _DATA_URL.match(image.url):
        return {"inlineData": {"mimeType": inline[1], "data": image.url[inline.end() :]}}
    kind = mimetypes.guess_type(image.url.partition("?")[0])[0] or ""
    kind = kind if kind.startswith("image/") else "image/jpeg"
    return {"fileData": {"mimeType": kind, "fileUri": image.url}}


def _mark_unsigned_calls(contents: list[Json]) -> None:
    """Sign the first call of each step since the user last spoke, which is what the API checks."""
    for content in reversed(contents):
        parts = items(content["parts"])
        if content["role"] == "user" and "functionResponse" not in parts[0]:
            return
        if call := next((part for part in parts if "functionCall" in part), None):
            call.setdefault("thoughtSignature", UNSIGNED)
