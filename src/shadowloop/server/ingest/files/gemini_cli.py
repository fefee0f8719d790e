"""The session logs of Gemini CLI.

An older log is one document. A newer one is a header and then a message on each line, which is
written again whenever it gains tokens or tool calls. A message stays when the log goes back to an
earlier one or replaces its history, since it was run and paid for.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from shadowloop.formats import apis
from shadowloop.formats.values import count, fields, identifier, items, json_text, parse_json, text
from shadowloop.records.messages import Message, Part, Reasoning, ToolRequest, ToolResult, Usage
from shadowloop.server.config.store import MAX_DOCUMENT_BYTES
from shadowloop.server.facts.chats import PARTIAL_LOG, Chat, ChatEntry
from shadowloop.server.facts.transcripts import parse_time_ns
from shadowloop.server.ingest.files.file_format import FileFormat, Located

_Object = Mapping[str, Any]

_FAILED = ("error", "cancelled")
_NOT_TYPED = ("<session_context>", "<hook_context>", "<state_snapshot>")


def _is_header(value: _Object) -> bool:
    if "sessionId" not in value:
        return False
    kinds = (fields(message).get("type") for message in items(value.get("messages")))
    return "projectHash" in value or "gemini" in kinds


def _read(values: Iterator[Located]) -> Iterator[Located]:
    header: Located | None = None
    records: dict[object, Located] = {}
    for located in values:
        with located.naming_errors():
            line = located.object
        if _is_header(line) and (header is None or _key(line) != _key(header.value)):
            yield from _session(header, records) if header else ()
            header, records = located, {}
        for record in map(fields, [line] if "type" in line else items(line.get("messages"))):
            records[identifier(record.get("id")) or len(records)] = Located(
                located.location, record
            )
        for record in map(fields, items(fields(line.get("$set")).get("messages"))):
            if record.get("model") or record.get("tokens"):
                records.setdefault(identifier(record.get("id")), Located(located.location, record))
    yield from _session(header, records) if header else ()


def _key(header: _Object) -> str:
    """Return what tells a log from the others, some of which share its session's id."""
    return f"gemini-cli {header['sessionId']} {header.get('startTime')} {header.get('kind')}"


def _session(header: Located, records: Mapping[object, Located]) -> Iterator[Located]:
    entries: list[ChatEntry] = []
    answered: set[str | None] = set()
    for located in records.values():
        record = located.value
        with located.naming_errors():
            if record.get("type") == "user":
                entries += _user_entries(record, answered)
            elif record.get("type") == "gemini" and not _is_made_up(record):
                added = list(_model_entries(record))
                answered.update(result.id for entry in added for result in entry.message.results)
                entries += added
            elif record.get("type") == "gemini" and entries and entries[-1].message.opens_turn:
                entries[-1].message = replace(entries[-1].message, role="system")
    if any(entry.is_step for entry in entries):
        found = Chat(
            _key(header.value),
            entries,
            gap=PARTIAL_LOG,
            program="gemini-cli",
            is_sub_agent=header.value.get("kind") == "subagent",
            conversation=identifier(header.value["sessionId"]),
        )
        yield Located(header.location, found)


def _link(chat: Chat, path: Path) -> None:
    """Give a sub-agent its parent, whose log is the session's latest that began before it.

    A sub-agent's log is in a folder named for the session. An older one has the session's own id.
    """
    if not chat.is_sub_agent:
        return
    folder = path.absolute().parent
    began_ns = min(filter(None, (entry.time_ns for entry in chat.entries)), default=0)
    for place, session in ((folder.parent, folder.name), (folder, chat.conversation or "")):
        starts = {
            _key(header): parse_time_ns(header.get("startTime")) or 0
            for header in _headers(place, session)
        }
        if earlier := [key for key in starts if starts[key] <= began_ns]:
            chat.parent_key, chat.conversation = max(earlier, key=starts.__getitem__), session
            return


def _headers(folder: Path, session: str) -> Iterator[_Object]:
    """Yield the headers of a session's own logs, whose names end with the start of its id."""
    for path in sorted(folder.glob("session-*.json*")):
        if not path.stem.endswith(session[:8]):
            continue
        with suppress(OSError), path.open("rb") as file:
            read = file.readline if path.suffix == ".jsonl" else file.read
            header = fields(parse_json(read(MAX_DOCUMENT_BYTES).decode("utf-8-sig", "replace")))
            if header.get("sessionId") == session and header.get("kind") != "subagent":
                yield header


def _is_made_up(record: _Object) -> bool:
    """Return whether the CLI wrote a model's message itself, as it does to compact a history."""
    is_called = any(record.get(key) for key in ("model", "tokens", "toolCalls"))
    return isinstance(record.get("content"), list) and not is_called


def _parts(content: object) -> list[Part]:
    listed = content if isinstance(content, list) else [content] * bool(content)
    parts = [{"text": part} if isinstance(part, str) else part for part in listed]
    parsed = apis.parse_request({"contents": [{"role": "user", "parts": parts}]}, "gemini")
    return [part for message in parsed.messages for part in message.parts]


def _user_entries(record: _Object, answered: set[str | None]) -> Iterator[ChatEntry]:
    message = Message("user", tuple(_parts(record.get("content"))))
    if message.results:  # Most are also in the record of their call.
        message = Message("tool", tuple(one for one in message.results if one.id not in answered))
    elif message.text.lstrip().startswith(_NOT_TYPED):
        message = replace(message, role="system")
    if message.parts:
        yield ChatEntry(message, parse_time_ns(record.get("timestamp")))


def _model_entries(record: _Object) -> Iterator[ChatEntry]:
    calls = [fields(call) for call in items(record.get("toolCalls"))]
    parts: list[Part] = [
        Reasoning(": ".join(filter(None, (text(one.get("subject")), text(one.get("description"))))))
        for one in map(fields, items(record.get("thoughts")))
    ]
    content = _parts(record.get("content"))
    parts += (part for part in content if not (calls and isinstance(part, ToolRequest)))
    requests = [
        ToolRequest(
            identifier(call.get("id")),
            text(call.get("name")) or "",
            json_text(call.get("args", {})),
        )
        for call in calls
    ]
    yield ChatEntry(
        Message("assistant", (*parts, *requests)),
        parse_time_ns(record.get("timestamp")),
        text(record.get("model")),
        _usage(fields(record.get("tokens"))),
    )
    for call, request in zip(calls, requests, strict=True):
        if result := _result(call, request):
            yield ChatEntry(Message("tool", (result,)), parse_time_ns(call.get("timestamp")))


def _result(call: _Object, request: ToolRequest) -> ToolResult | None:
    """Return a call's result. Its record can also hold those of the calls beside it."""
    shown, failed = (
        Message("tool", tuple(_parts(call.get("result")))),
        call.get("status") in _FAILED,
    )
    own = [result for result in shown.results if result.id == request.id] or shown.results
    if own:
        return ToolResult(request.id, own[0].content, failed or own[0].failed)
    content = shown.text or text(call.get("resultDisplay")) or ""
    is_over = failed or shown.parts or call.get("status") == "success"
    return ToolResult(request.id, content, failed) if is_over else None


def _usage(tokens: _Object) -> Usage | None:
    sent, written, cached, thoughts, tool = (
        count(tokens.get(name)) or 0 for name in ("input", "output", "cached", "thoughts", "tool")
    )
    return Usage(sent + tool, written + thoughts, cached, 0, thoughts) if tokens else None


GEMINI_CLI = FileFormat("Gemini CLI sessions", _is_header, _read, is_session_log=True, link=_link)
