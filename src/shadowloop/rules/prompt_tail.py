"""Read what a prompt has gained since the model last acted: the user's words, and results."""

from typing import NamedTuple

from shadowloop.records.messages import Message, Shown

_FURTHEST_BACK = 1_000  # messages, so that a history without calls is not read whole at each step


class Tail(NamedTuple):
    """The end of a prompt."""

    texts: tuple[str, ...] = ()
    """The user's messages, newest first."""
    has_reply: bool = False
    """Whether the model answered the user in it."""
    follows_calls: bool = False
    """Whether it begins after a message that chose tools."""

    @property
    def words(self) -> int | None:
        """A hash of what the user said, or None if the user said nothing."""
        return hash(self.texts) if self.texts else None


def since_last_calls(shown: Shown) -> Tail:
    """Return what follows the last message in which the model chose tools.

    Where the history shows no calls, that is what follows the model's last message.
    """
    texts: list[str] = []
    latest: tuple[str, ...] | None = None
    for place in range(shown.length - 1, max(shown.length - _FURTHEST_BACK, 0) - 1, -1):
        message = shown.history[place]
        if message.role == "assistant":
            if message.requests:
                return Tail(tuple(texts), has_reply=latest is not None, follows_calls=True)
            latest = tuple(texts) if latest is None else latest
        elif message.opens_turn:
            texts.append(message.text)
    return Tail(tuple(texts)) if latest is None else Tail(latest, has_reply=True)


def since_last_reply(shown: Shown) -> list[Message]:
    """Return the messages that follow the model's last one."""
    start = shown.length
    while start and shown.history[start - 1].role != "assistant":
        start -= 1
    return list(shown.history[start : shown.length])


def latest_words(shown: Shown) -> int | None:
    """Return a hash of the user's last message, wherever it is."""
    for place in range(shown.length - 1, -1, -1):
        if shown.history[place].opens_turn:
            return Tail((shown.history[place].text,)).words
    return None
