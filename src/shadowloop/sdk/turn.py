"""What a candidate's entry is called with."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shadowloop.records.formats import chat
from shadowloop.records.formats.responses_input import as_responses_input
from shadowloop.records.messages import Message
from shadowloop.sdk.frameworks import histories


@dataclass(frozen=True, kw_only=True)
class Turn:
    """One live turn: the user's new `message`, after the reference's `history`.

    `history` holds OpenAI chat messages, less the opening system prompt, which is `instructions`.
    `context` is what the live run gave to `annotate(context=...)`. `scratch` is an empty folder
    that lasts for this turn.

    Each `as_` method gives `history` alone, without `message`, in one framework's own form.
    """

    history: list[dict[str, Any]] = field(default_factory=list)
    message: str = ""
    context: Any = None
    instructions: str | None = None
    scratch: Path | None = None

    def as_responses_input(self) -> list[Any]:
        """For the Responses API, and for an input or a session of the OpenAI Agents SDK."""
        return as_responses_input(self.history)

    def as_pydantic_ai_messages(self) -> list[Any]:
        """For `message_history`."""
        return list(histories.for_pydantic_ai(self._messages()))

    def as_llama_index_messages(self) -> list[Any]:
        """For `chat_history`."""
        return list(histories.for_llama_index(self._messages()))

    def as_autogen_messages(self) -> list[Any]:
        """For a model context's `initial_messages`."""
        return list(histories.for_autogen(self._messages()))

    def _messages(self) -> list[Message]:
        return [chat.read_message(message) for message in self.history]
