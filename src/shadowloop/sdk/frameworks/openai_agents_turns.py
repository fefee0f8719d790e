"""Know the next turn of a chat, which starts with whichever agent the last turn was handed to.

That agent is the user's own object, and may serve other chats unattached, so it is not marked.
A turn is known by its agent's name and by its links: the ids that it shares with the turn before.
"""

import threading
from collections.abc import Iterable
from typing import Generic, TypeVar

from shadowloop.records.formats.values import fields
from shadowloop.sdk.breaker import MAX_CONVERSATIONS

T = TypeVar("T")

_MOST_LINKS = 3 * MAX_CONVERSATIONS  # a conversation's id, a response's and a tool call's


class Turns(Generic[T]):
    """A link that is not a string is ignored."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # the garbage collector may end a run while it is held
        self._expected: dict[tuple[str, str], T] = {}  # the oldest first

    def expect(self, agent: str, links: Iterable[object], value: T) -> None:
        with self._lock:
            for key in _keys(agent, links):
                self._expected.pop(key, None)
                self._expected[key] = value
            while len(self._expected) > _MOST_LINKS:
                del self._expected[next(iter(self._expected))]

    def find(self, agent: str, links: Iterable[object]) -> T | None:
        return next(filter(None, map(self._expected.get, _keys(agent, links))), None)


def newest_call_id(history: object) -> object:
    """Of the last tool call or handoff in a run's input, which may also be only text."""
    newest_first = reversed(history) if isinstance(history, list) else ()
    return next(filter(None, (fields(item).get("call_id") for item in newest_first)), None)


def _keys(agent: str, links: Iterable[object]) -> list[tuple[str, str]]:
    return [(agent, link) for link in links if isinstance(link, str)]
