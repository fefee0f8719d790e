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


class History:
    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._user_messages = 0
        self._opening: int | None = None
        self._tokens = 0
        self._tokens_shown = 0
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
        tokens = self._tokens + estimate_tokens(system) + estimate_text_tokens(tools)
        added, self._tokens_shown = self._tokens - self._tokens_shown, self._tokens
        return ContextSeen(
            user_messages=self._user_messages,
            opening=self._opening,
            estimated_tokens=tokens,
            offers_tools=bool(tools),
            results=tuple(self._results),
            shown=Shown(system, self.messages, len(self.messages), tools),
            added_tokens=added,
        )
