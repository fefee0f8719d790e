"""Noticing an endpoint that drops part of a long prompt in silence, as Ollama does by default.

Its answer is to another question, and says nothing about the model. A low count of input tokens
raises the suspicion, but tokenizers differ too much for that to prove it. So the prompt is sent
again with a few more words at the start of its history. If the count does not grow, they were cut.
"""

import math
from dataclasses import dataclass, replace

from shadowloop.records.messages import Message, Text
from shadowloop.server.candidates.prompt_edits import instructions_of
from shadowloop.server.candidates.questions import ModelQuestion

_MIN_WINDOW_TOKENS = 2040
"""No server's default window is smaller, so a lower count alone raises no suspicion."""
_SUSPICIOUS_SHARE = 0.8
_SUSPICIOUS_SHARE_ONCE_SEEN = 0.97
_NEAR_WINDOW_TOKENS = 8
_PADDING = Text("Please read all of the conversation that follows. " * 4)


@dataclass
class TruncationCheck:
    """What is known about how much of a prompt one model is shown. Sizes are expected tokens."""

    max_whole: int = 0
    """The size of the largest prompt that is known to arrive whole."""
    min_truncated: float = math.inf
    max_counted: int = 0
    """The highest count of a prompt that was cut. A higher one means that the window has grown."""
    tokens_per_expected: float = 1.0
    """How this model's count relates to the expected one, in a prompt that arrives whole."""

    def is_suspicious(self, expected: int, counted: int) -> bool:
        """Return whether a prompt of this size may have been cut, given the endpoint's count."""
        if expected <= self.max_whole or counted >= 1.1 * expected:
            return False
        likely = expected * self.tokens_per_expected
        if self.min_truncated < math.inf:
            return counted < _SUSPICIOUS_SHARE_ONCE_SEEN * likely or _fills_a_window(counted)
        is_low = counted < _SUSPICIOUS_SHARE * likely
        return counted >= _MIN_WINDOW_TOKENS and (is_low or _fills_a_window(counted))

    def is_known_truncated(self, expected: int, counted: int) -> bool:
        return expected >= self.min_truncated and counted <= self.max_counted

    def confirm(self, expected: int, counted: int, counted_with_padding: int) -> bool:
        """Return whether the prompt was cut, given the count for its `padded` form."""
        if counted_with_padding <= counted:
            self.min_truncated = min(self.min_truncated, expected)
            self.max_counted = max(self.max_counted, counted)
            return True
        self.max_whole, self.tokens_per_expected = expected, counted / expected
        return False


def padded(question: ModelQuestion) -> ModelQuestion:
    """Return the question with a few more words in the oldest message after the instructions."""
    messages = question.prompt.messages
    system = instructions_of(messages)
    oldest, *rest = messages[len(system) :] or (Message("user", ()),)
    longer = (*system, replace(oldest, parts=(_PADDING, *oldest.parts)), *rest)
    return question._replace(prompt=replace(question.prompt, messages=longer))


def _fills_a_window(tokens: int) -> bool:
    """Return whether a count is a power of two or just under one, as the size of a window is."""
    return (1 << (tokens - 1).bit_length()) - tokens <= _NEAR_WINDOW_TOKENS
