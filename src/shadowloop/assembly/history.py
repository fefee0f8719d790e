"""A growing list of messages, with the running totals that each step reads off it."""

from collections.abc import Sequence

from shadowloop.assembly.observations import ContextSeen
from shadowloop.records.messages import Message, ToolResult, estimate_text_tokens, estimate_tokens


class History:
    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._user_messages = 0
        self._opening: int | None = None
        self._tokens = 0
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
        return ContextSeen(
            self._user_messages, self._opening, tokens, bool(tools), tuple(self._results)
        )
