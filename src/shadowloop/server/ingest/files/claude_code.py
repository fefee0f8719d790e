"""The session logs of Claude Code, and what it prints with `--output-format stream-json`.

A line is one content block of a message, or an event that no model saw. The lines form a tree,
which branches where the user went back. Every branch was run and paid for, so all are kept.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from shadowloop.formats import chat
from shadowloop.formats.values import fields, json_text, text
from shadowloop.records.base import derive_id
from shadowloop.records.errors import InputError
from shadowloop.records.messages import Message, Text
from shadowloop.server.facts.chats import PARTIAL_LOG, Chat, ChatEntry
from shadowloop.server.facts.transcripts import parse_time_ns
from shadowloop.server.ingest.files.file_format import FileFormat, Located

_Line = Mapping[str, Any]

_MESSAGE_TYPES = ("user", "assistant")
_EVENT_IDS = ("leafUuid", "parentUuid", "isSnapshotUpdate", "permissionMode", "lastPrompt")
# Claude Code writes these in the user's name.
_NOT_TYPED = re.compile(
    r"\s*(<(local-command|bash|ide|system|task)[-_]|<command-name>|\[Request interrupted by user)"
)
_NO_MODEL = "<synthetic>"


def _recognizes(line: _Line) -> bool:
    if line.get("type") in _MESSAGE_TYPES and isinstance(line.get("message"), dict):
        return any(key in line for key in ("sessionId", "session_id", "uuid", "timestamp"))
    return line.get("type") == "queue-operation" or (
        "type" in line and any(key in line for key in _EVENT_IDS)
    )


def _read(values: Iterator[Located]) -> Iterator[Located]:
    log = _Log()
    for located in values:
        with located.naming_errors():
            log.add(located.object, located.location)
    for found in log.chats.values():
        if any(entry.is_step for entry in found.value.entries):
            yield found


class _Log:
    """The sessions and sub-agents of one file."""

    def __init__(self) -> None:
        self.chats: dict[str, Located] = {}
        self._side_chains: dict[str | None, str] = {}
        self._seen: set[tuple[str, str | None, str]] = set()
        self._replies: dict[tuple[str, str], ChatEntry] = {}

    def add(self, line: _Line, location: str) -> None:
        side_chain, kind = self._side_chain(line), line.get("type")
        queued = fields(line.get("attachment"))
        if queued.get("type") == "queued_command" and queued.get("commandMode") == "prompt":
            raw = {"content": queued.get("prompt")}  # The user typed it while the agent worked.
        elif kind not in _MESSAGE_TYPES:
            if fields(line.get("message")).get("role") in _MESSAGE_TYPES:
                raise InputError(f"a message has an unknown type ({str(kind)[:60]!r})")
            return
        elif "content" not in (raw := dict(fields(line.get("message")))):
            raise InputError('"message.content" is missing')

        found = self._chat(line, side_chain, location)
        if uuid := text(line.get("uuid")):
            identity = str(found.key), text(line.get("timestamp")), uuid
            if identity in self._seen:
                return
            self._seen.add(identity)
        time_ns = parse_time_ns(line.get("timestamp"))
        if kind != "assistant":
            found.entries.append(ChatEntry(_user_message(line, raw), time_ns))
        elif raw.get("model") != _NO_MODEL and not line.get("isApiErrorMessage"):
            self._add_reply(found, line, raw, time_ns)

    def _side_chain(self, line: _Line) -> str | None:
        """Return the id of the sub-agent that wrote a line. Older logs have only parent links."""
        if not line.get("isSidechain"):
            return text(line.get("parent_tool_use_id"))
        uuid = text(line.get("uuid"))
        parent = text(line.get("parentUuid") or line.get("logicalParentUuid"))
        chain = text(line.get("agentId")) or (parent and self._side_chains.get(parent)) or uuid
        self._side_chains[uuid] = chain or "side"
        return chain or "side"

    def _chat(self, line: _Line, side_chain: str | None, location: str) -> Chat:
        # A fork begins with a copy of its parent's lines, which belong to the parent's run.
        session = text(fields(line.get("forkedFrom")).get("sessionId"))
        session = session or text(line.get("sessionId") or line.get("session_id"))
        session = session or next((one.value.conversation for one in self.chats.values()), None)
        session = session or derive_id(json_text(line))
        main = f"claude-code {session}"
        key = f"{main} {side_chain}" if side_chain else main
        if key not in self.chats:
            found = Chat(
                key,
                gap=PARTIAL_LOG,
                program="claude-code",
                is_sub_agent=bool(side_chain),
                parent_key=main if side_chain else None,
                conversation=session,
                version=text(line.get("version")),
            )
            self.chats[key] = Located(location, found)
        known: Chat = self.chats[key].value
        return known

    def _add_reply(self, found: Chat, line: _Line, raw: _Line, time_ns: int | None) -> None:
        """Add a line to its reply. Each line repeats the usage as it stood at that time."""
        reply = chat.parse_response({**raw, "role": "assistant"})
        message = reply.message or Message("assistant", ())
        reply_id = reply.id or text(line.get("requestId"))
        entry = self._replies.get((str(found.key), reply_id)) if reply_id else None
        if entry is None:
            entry = ChatEntry(message, time_ns, reply.model, reply.usage, reply.finish_reason)
            found.entries.append(entry)
            if reply_id:
                entry.key = f"{reply_id} {line.get('requestId')} {time_ns}"
                self._replies[str(found.key), reply_id] = entry
            return
        added = (part for part in message.parts if part not in entry.message.parts)
        entry.message = replace(entry.message, parts=(*entry.message.parts, *added))
        entry.finish_reason = reply.finish_reason or entry.finish_reason
        entry.time_ns = time_ns or entry.time_ns
        usages = filter(None, (reply.usage, entry.usage))
        entry.usage = max(usages, key=lambda usage: usage.output_tokens or 0, default=None)


def _user_message(line: _Line, raw: _Line) -> Message:
    """Return a message in the user's name, with the role of whoever really wrote it."""
    message = chat.parse_message({**raw, "role": "user"})
    if message.results:
        return replace(message, role="tool")
    is_typed = any(
        not (isinstance(part, Text) and _NOT_TYPED.match(part.content)) for part in message.parts
    )
    if is_typed and not (line.get("isMeta") or line.get("isCompactSummary")):
        return message
    return replace(message, role="system")


CLAUDE_CODE = FileFormat("Claude Code sessions", _recognizes, _read, is_session_log=True)
