"""Convert only what is new in a request: each step sends the history and the tools again.

It goes by content, not identity, so whatever was edited in place is noticed.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import orjson

from shadowloop.records.formats import chat, genai
from shadowloop.records.formats.values import fields
from shadowloop.records.messages import Message
from shadowloop.sdk.snapshots import MAX_PROMPT, prompt_json


class History(NamedTuple):
    """`written` is the messages' JSON in the GenAI conventions' shape, and `size` its bytes.

    It is None where it would have to be mended or cut.
    """

    messages: tuple[Message, ...] = ()
    written: str | None = "[]"
    size: int = 1

    def extended(self, added: tuple[Message, ...]) -> "History":
        if not added:
            return self
        messages = self.messages + added
        more = _content([genai.write_message(message) for message in added])
        size = self.size + len(more) - 1
        if self.written is None or not more or size > MAX_PROMPT:
            return History(messages, None)
        if not self.messages:
            return History(messages, more.decode(), size)
        return History(messages, f"{self.written[:-1]},{more[1:].decode()}", size)

    def json(self) -> tuple[str, bool]:
        """The text to record, and whether it was cut."""
        if self.written is not None:
            return self.written, False
        return prompt_json([genai.write_message(message) for message in self.messages])


class Tools(NamedTuple):
    """Runs share these, so nothing may change `definitions`."""

    definitions: list[dict[str, Any]]
    json: tuple[str, bool]

    @classmethod
    def of(cls, raw: Sequence[object]) -> "Tools":
        definitions = chat.read_tools(raw)
        return cls(definitions, prompt_json(definitions))


class RequestMemo:
    """One run's last history."""

    def __init__(self) -> None:
        # Replaced whole, since a run may call its model from several threads.
        self._last = (memoryview(b""), History())

    def history(self, raw: Sequence[object]) -> History:
        content = _content(raw)
        opening, known = self._last
        if not (opening and content.startswith(opening)):
            known = History()
        history = known.extended(tuple(map(chat.read_message, raw[len(known.messages) :])))
        # Less the closing bracket, so that a longer list begins so.
        self._last = memoryview(content)[:-1], history
        return history


def read_tools(raw: Sequence[object]) -> Tools:
    content = _content(raw)
    return _tools_in(content) if content else Tools.of(raw)


@functools.lru_cache(maxsize=32)
def _tools_in(content: bytes) -> Tools:
    return Tools.of(orjson.loads(content))


def _content(value: object) -> bytes:
    """Empty where the value is not plain enough to be written this way."""
    try:
        return orjson.dumps(value, default=lambda each: dict(fields(each)))
    except orjson.JSONEncodeError:
        return b""
