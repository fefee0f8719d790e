"""The session logs of Codex, which it calls rollouts.

After a header come items of the Responses API and events. The oldest logs have bare items, and the
others wrap each in a line with a time. Nothing marks where one model call ends and the next begins,
except the event that counts its tokens.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from shadowloop.formats import responses
from shadowloop.formats.values import count, fields, parse_json, text
from shadowloop.records.messages import Message, ToolResult, Usage
from shadowloop.server.facts.chats import PARTIAL_LOG, Chat, ChatEntry
from shadowloop.server.facts.transcripts import parse_time_ns
from shadowloop.server.ingest.files.file_format import FileFormat, Located
from shadowloop.server.ingest.files.messages import as_function_item

_Object = Mapping[str, Any]

_LINE_TYPES = ("session_meta", "response_item", "turn_context", "event_msg")
_COUNTS = (
    *("input_tokens", "output_tokens", "cached_input_tokens", "cache_write_input_tokens"),
    "reasoning_output_tokens",
)
# Codex writes these in the user's name.
_NOT_TYPED = re.compile(
    r"\s*(# AGENTS\.md instructions|<(environment_context|user_instructions|user_shell_command"
    r"|user_action|turn_aborted|skill|subagent_notification|recommended_plugins)\b)"
)
_EXIT_CODE = re.compile(r"(?m)^(?:Exit code:|Process exited with code) (-?\d{1,10})$")
_UUID7_TIME = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}(?=-7)")
_COPY_PAUSE_NS = 10**9


def _recognizes(line: _Object) -> bool:
    return (line.get("type") in _LINE_TYPES and "payload" in line) or _is_old_header(line)


def _is_old_header(line: _Object) -> bool:
    return {"id", "timestamp"} <= line.keys() <= {"id", "timestamp", "instructions", "git"}


def _read(values: Iterator[Located]) -> Iterator[Located]:
    session: _Session | None = None
    for located in values:
        with located.naming_errors():
            line = located.object
            kind, payload = line.get("type"), fields(line.get("payload"))
            if "payload" not in line:
                kind, payload = "session_meta" if _is_old_header(line) else "response_item", line
            time_ns = parse_time_ns(line.get("timestamp"))
            ended = None
            if session is None or (kind == "session_meta" and not session.holds(payload)):
                header = payload if kind == "session_meta" else {}
                ended, session = session, _Session(header, located)
            session.add(kind, payload, time_ns)
        yield from ended.finish() if ended else ()
    yield from session.finish() if session else ()


class _Session:
    """One thread of Codex. A fork, or a sub-agent, may begin with a copy of its parent's log."""

    def __init__(self, header: _Object, first: Located) -> None:
        self._location, self._id = first.location, text(header.get("id"))
        source = fields(header.get("source"))
        spawn = fields(fields(source.get("subagent")).get("thread_spawn"))
        parent = text(spawn.get("parent_thread_id") or header.get("parent_thread_id"))
        self._has_parent = bool(parent or header.get("forked_from_id"))
        instructions = text(fields(header.get("base_instructions")).get("text"))
        self._chat = Chat(
            f"codex {self._id or first.value}",
            system=responses.parse_input(instructions)[0].parts if instructions else (),
            gap=PARTIAL_LOG,
            program="codex",
            is_sub_agent=bool(parent) or "subagent" in source,
            parent_key=parent and f"codex {parent}",
            conversation=(parent and (text(header.get("session_id")) or parent)) or self._id,
            version=text(header.get("cli_version")),
        )
        self._model: str | None = None
        self._time_ns: int | None = None
        self._is_copy = self._has_own_step = False
        self._total: _Object = {}
        self._counts = 0
        self._step: ChatEntry | None = None
        """The latest model call, while more of its items or its count may come."""
        self._counts_first: bool | None = None
        """Whether a call's count comes before its items, as it does in some versions."""
        self._waiting: Usage | None = None
        self._failed: set[str | None] = set()

    def holds(self, header: _Object) -> bool:
        """Return whether a further header is this session's own, or was copied from a parent."""
        return header.get("id") == self._id or (self._has_parent and not self._has_own_step)

    def add(self, kind: object, payload: _Object, time_ns: int | None) -> None:
        self._follow_copy(kind, payload, time_ns)
        self._time_ns = time_ns or self._time_ns
        if kind == "turn_context":
            self._model = text(payload.get("model")) or self._model
        elif kind == "response_item":
            self._add_item(payload, time_ns)
        elif kind == "compacted":
            self._add_step_for_waiting_count()
            self._step = None
        elif payload.get("type") == "token_count":
            self._add_count(fields(payload.get("info")))
        elif "call_id" in payload and _reports_failure(payload):
            self._failed.add(text(payload["call_id"]))

    def finish(self) -> Iterator[Located]:
        """Yield the session's chat, unless no model answered in it."""
        self._add_step_for_waiting_count()
        for entry in self._chat.entries:
            if entry.is_step and entry.usage is None and self._counts:
                entry.error = "the log does not show that the call finished"
            if entry.message.results:
                parts = tuple(
                    replace(part, failed=True)
                    if isinstance(part, ToolResult) and (part.id in self._failed or _exited(part))
                    else part
                    for part in entry.message.parts
                )
                entry.message = replace(entry.message, parts=parts)
        if self._has_own_step:
            yield Located(self._location, self._chat)

    def _follow_copy(self, kind: object, payload: _Object, time_ns: int | None) -> None:
        """Note where the copy of the parent's log begins and ends.

        Its lines are stamped anew, all at once, but the ids of its turns still tell their age.
        """
        if kind == "session_meta":
            self._is_copy = self._is_copy or payload.get("id") != self._id
        elif self._is_copy:
            turn, own = (_UUID7_TIME.match(str(one)) for one in (payload.get("turn_id"), self._id))
            if turn and own:
                self._is_copy = turn[0] < own[0]
            elif time_ns and self._time_ns:
                self._is_copy = time_ns - self._time_ns < _COPY_PAUSE_NS
            if not self._is_copy:
                self._step = None

    def _add_item(self, item: _Object, time_ns: int | None) -> None:
        kind = text(item.get("type")) or ""
        if kind == "agent_message":  # Another agent wrote to this one.
            item = {"role": "user", "content": item.get("content")}
        elif not (kind in ("message", "reasoning") or kind.endswith(("_call", "_output"))):
            return
        if _reports_failure(fields(item.get("output"))):
            self._failed.add(text(item.get("call_id")))
        message = responses.parse_item(as_function_item(item))
        if message.role == "assistant":
            self._add_reply(message, time_ns)
            return
        if message.role == "user" and _NOT_TYPED.match(message.text):
            message = replace(message, role="system")
        if message.opens_turn and (self._counts_first or (self._step and self._step.usage)):
            self._step = None
        self._chat.entries.append(ChatEntry(message, time_ns))

    def _add_reply(self, message: Message, time_ns: int | None) -> None:
        if self._counts_first is None and not self._is_copy:
            self._counts_first = False
        step = self._step
        if step is not None and self._chat.entries[-1] is not step:
            # A tool can answer before the next call of the same reply is written down.
            is_answered = self._chat.entries[-1].message.role == "tool"
            step = step if is_answered and message.requests and self._total else None
        if step is None or self._waiting:
            self._begin_step(message, time_ns)
        else:
            step.message = replace(step.message, parts=step.message.parts + message.parts)
            step.time_ns = time_ns if self._chat.entries[-1] is step else step.time_ns

    def _begin_step(self, message: Message, time_ns: int | None) -> None:
        self._step = ChatEntry(message, time_ns, self._model, self._waiting)
        self._step.origin = "copied" if self._is_copy else "model"
        self._has_own_step = self._has_own_step or not self._is_copy
        self._chat.entries.append(self._step)
        self._waiting = None

    def _add_count(self, info: _Object) -> None:
        """Take a count of tokens. One whose total has not moved is the last one again."""
        total, before = fields(info.get("total_token_usage")), self._total
        if not total or total == before:
            return
        self._total = total
        last = fields(info.get("last_token_usage"))
        if not last.get("input_tokens"):
            last = {
                key: (count(total.get(key)) or 0) - (count(before.get(key)) or 0) for key in total
            }
        sent, written, read, cached, reasoning = (count(last.get(name)) for name in _COUNTS)
        if self._is_copy or not (sent or written):
            return
        usage = Usage(sent, written, read or 0, cached or 0, reasoning)
        self._counts += 1
        if self._counts_first is None:
            self._counts_first = True
        self._add_step_for_waiting_count()
        if self._step is not None and self._step.usage is None:
            self._step.usage, self._step = usage, None
        else:
            self._waiting = usage
            if not self._counts_first:
                self._add_step_for_waiting_count()

    def _add_step_for_waiting_count(self) -> None:
        """Add a model call that was paid for and left no items, as one that compacts does."""
        if self._waiting:
            self._begin_step(Message("assistant", ()), self._time_ns)
            self._step = None


def _reports_failure(event: _Object) -> bool:
    result = fields(event.get("result"))
    return (
        event.get("success") is False
        or bool(event.get("exit_code"))
        or "Err" in result
        or fields(result.get("Ok")).get("isError") is True
    )


def _exited(result: ToolResult) -> bool:
    """Return whether a command's result says that it ended with an error."""
    if result.content.startswith('{"output"'):
        return _reports_failure(fields(fields(parse_json(result.content)).get("metadata")))
    found = _EXIT_CODE.search(result.content[:300].partition("Output:")[0])
    return found is not None and int(found[1]) != 0


CODEX = FileFormat("Codex sessions", _recognizes, _read, is_session_log=True)
