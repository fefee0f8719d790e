"""Notice a model saying the same thing again and again, in one reply or step after step.

No description quotes the text, since findings are kept even where content is not.
"""

from collections.abc import Iterator

from shadowloop.records.frozen import record
from shadowloop.records.limits import Limits
from shadowloop.records.messages import Message, Shown
from shadowloop.rules.prompt_tail import since_last_reply

SHORTEST_TEXT = 50  # characters; "One moment." and a classifier's label recur in healthy runs
SHORTEST_CHANT = 500  # characters, all rounds together
FEWEST_ROUNDS = 4  # with fewer, `_periodic_places` could step over a chant


@record
class Said:
    """Hashes of the last reply and of the user's words before it, and how often they have come."""

    text: int | None = None
    times: int = 0
    words: int | None = None

    def after(self, decision: Message, shown: Shown) -> "Said":
        """Return the state after a step. One that calls tools is judged by its calls instead."""
        text = "" if decision.requests else " ".join(decision.text.split())
        if len(text) < SHORTEST_TEXT:
            return Said()
        texts = tuple([each.text for each in since_last_reply(shown) if each.opens_turn])
        words = hash(texts) if texts else self.words
        is_same = (hash(text), words) == (self.text, self.words)
        return Said(hash(text), self.times + 1 if is_same else 1, words)

    def excess(self, limits: Limits) -> str | None:
        allowed = limits.max_text_repeats
        if allowed is None or self.times <= allowed:
            return None
        return f"the same text came in {self.times} steps running (limit {allowed})"


def chant(reply: str, limits: Limits) -> str | None:
    """Describe a passage that one reply holds back to back more often than it may.

    Closed code blocks, and passages without a letter, are data or layout and do not count.
    """
    if limits.max_text_repeats is None or len(reply) < SHORTEST_CHANT:
        return None
    allowed = max(limits.max_text_repeats, FEWEST_ROUNDS - 1)
    for prose in _outside_code(reply):
        text = " ".join(prose.split()) + " "  # so that the last round ends as the others do
        for start, period in _periodic_places(text):
            if not any(character.isalpha() for character in text[start : start + period]):
                continue
            rounds = _stretch(text, start, period) // period
            if rounds > allowed and rounds * period >= SHORTEST_CHANT:
                return (
                    f"a passage of {period:,} characters came {rounds:,} times running "
                    f"in one reply (limit {allowed})"
                )
    return None


def _outside_code(reply: str) -> list[str]:
    """A block that never closes stays in: a model that chants is cut off inside it."""
    pieces = reply.split("```")
    unclosed = pieces[-1:] if len(pieces) % 2 == 0 else []
    return pieces[::2] + unclosed


def _periodic_places(text: str) -> Iterator[tuple[int, int]]:
    """Places at which the text recurs at once, each with the distance at which it does.

    A sample at least as long as a passage next occurs exactly one round later. Doubling the
    sample's size finds passages of any length with a few searches, where trying each is quadratic.
    """
    size = SHORTEST_CHANT // FEWEST_ROUNDS
    while 2 * size <= len(text):
        for start in range(0, len(text) - size, size // 2):
            again = text.find(text[start : start + size], start + 1, start + 2 * size)
            if again != -1:
                yield start, again - start
        size *= 2


def _stretch(text: str, start: int, period: int) -> int:
    """The length of the text around `start` that repeats with this period."""
    end = start + period
    while end < len(text) and text[end] == text[end - period]:
        end += 1
    while start > 0 and text[start - 1] == text[start - 1 + period]:
        start -= 1
    return end - start
