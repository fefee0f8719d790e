"""Convert only what a run's request adds to its last one: each step sends the history again."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import orjson

from shadowloop.records.formats import chat, genai
from shadowloop.records.formats.values import fields
from shadowloop.records.messages import Message


class Converted(NamedTuple):
    """`written` are the messages in the GenAI conventions' shape."""

    messages: tuple[Message, ...] = ()
    written: tuple[dict[str, Any], ...] = ()

    @classmethod
    def of(cls, messages: tuple[Message, ...]) -> "Converted":
        return cls(messages, tuple(map(genai.write_message, messages)))


class RequestMemo:
    """It goes by content, not identity, so a message that was edited in place is noticed."""

    def __init__(self) -> None:
        # Each pair is replaced whole, since a run may call its model from several threads.
        self._messages: tuple[bytes, Converted] = (b"", Converted())
        self._tools: tuple[bytes, list[dict[str, Any]]] = (b"", [])

    def messages(self, raw: Sequence[object]) -> Converted:
        opened = _content(raw)[:-1]  # less the closing bracket, so that a longer list begins so
        known_opened, known = self._messages
        if not (known_opened and opened.startswith(known_opened)):
            known = Converted()
        added = Converted.of(tuple(map(chat.read_message, raw[len(known.messages) :])))
        converted = Converted(known.messages + added.messages, known.written + added.written)
        self._messages = opened, converted
        return converted

    def tools(self, raw: Sequence[object]) -> list[dict[str, Any]]:
        content = _content(raw)
        if not content:
            return chat.read_tools(raw)
        known_content, tools = self._tools
        if content != known_content:
            tools = chat.read_tools(orjson.loads(content))
            self._tools = content, tools
        return tools


def _content(value: object) -> bytes:
    """Empty where the value is not plain enough to be compared this way."""
    try:
        return orjson.dumps(value, default=lambda each: dict(fields(each)))
    except orjson.JSONEncodeError:
        return b""
