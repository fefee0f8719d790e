"""A growing list of messages, with the running totals that each step reads off it."""

from collections.abc import Sequence

from shadowloop.assembly.observations import ContextSeen
from shadowloop.records.messages import (
    Message,
    Shown,
    ToolResult,
    estimate_text_tokens,
    estimate_tokens,
)

_OBJECT_TOKENS = 64  # what a message's Python objects weigh, beside its text


class History:
    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._user_messages = 0
        self._opening: int | None = None
        self._tokens = 0
        self._held = 0
        self._preamble: tuple[Sequence[Message], str | None] = (), None
        self._results: list[ToolResult] = []

    def add(self, message: Message) -> None:
        self.messages.append(message)
        self._tokens += estimate_tokens([message])
        if message.role == "assistant":
            self._results.clear()
            return
        self._results.extend(message.results)
        if message.opens_turn:
            self._user_messages += 1
            self._opening = hash(message.text)

    def context(self, system: Sequence[Message], tools: str | None) -> ContextSeen:
        of_system, of_tools = estimate_tokens(system), estimate_text_tokens(tools)
        tokens = self._tokens + of_system + of_tools
        held = self._tokens + _OBJECT_TOKENS * len(self.messages)
        added, self._held = held - self._held, held
        last_system, last_tools = self._preamble
        added += of_system * (system is not last_system) + of_tools * (tools is not last_tools)
        self._preamble = system, tools
        return ContextSeen(
            user_messages=self._user_messages,
            opening=self._opening,
            estimated_tokens=tokens,
            offers_tools=bool(tools),
            results=tuple(self._results),
            shown=Shown(system, self.messages, len(self.messages), tools),
            added_tokens=added,
        )
