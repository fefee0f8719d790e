"""Whether recorded system prompts vary, in which case one text cannot stand in for them all.

What varies is usually retrieved context, a date or a user's name. A candidate without it answers
differently, and would be rejected for that and not for its own wording.
"""

import difflib
import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shadowloop.records.messages import Message
from shadowloop.server.candidates.prompt_edits import instructions_of

VARIES = "the recorded system prompts vary, and replacing them whole would discard what varies"
KEEP_OR_DISCARD = (
    "To keep it, edit the prompt with replace_in_prompt or append_to_prompt (`shadow --replace OLD "
    "--with NEW`, or `--append TEXT`). To discard it, set discard_varying_prompts = true (`shadow "
    "--discard-varying-prompts`)"
)

SETTLED_CONVERSATIONS = 100
"""After so many conversations with a reworded prompt, it no longer matters what came before."""

_MIN_RELEASE_CONVERSATIONS = 5
_LONGEST_VALUE_S = 32 * 86_400  # A prompt may name only the month.
_MAX_VALUE_WORDS = 6
_QUOTED = 40


class ConversationPrompts(NamedTuple):
    """The distinct system prompts of one conversation."""

    texts: tuple[str, ...]
    began_s: float


@dataclass(frozen=True)
class Variation:
    """Two recorded system prompts that differ."""

    one: str
    other: str

    @property
    def place(self) -> str:
        """Where they part. It quotes nothing, so that it can be logged."""
        shared = self._shared
        line, column = shared.count("\n") + 1, len(shared.rpartition("\n")[2]) + 1
        return f"two of them part at line {line}, column {column}"

    def refusal(self) -> str:
        """Return the message that refuses a whole replacement, and quotes both prompts."""
        start, end = max(len(self._shared) - _QUOTED, 0), len(self._shared) + _QUOTED
        quotes = "".join(
            f"  {'...' * bool(start)}{text[start:end]!r}{'...' * bool(text[end:])}\n"
            for text in (self.one, self.other)
        )
        return f"{VARIES}; {self.place}:\n{quotes}{KEEP_OR_DISCARD}."

    @property
    def _shared(self) -> str:
        return os.path.commonprefix([self.one, self.other])  # noqa: RUF071 (these are no paths)


class CurrentPrompt(NamedTuple):
    """The one system prompt that the agent has today."""

    text: str
    after_s: float | None
    """When the last conversation with the prompt of a past release began, if there was one."""


def system_text(messages: Sequence[Message]) -> str:
    """Return the text that a whole replacement takes out of a prompt."""
    return "\n".join(message.text for message in instructions_of(messages))


def current_prompt(
    newest_first: Sequence[ConversationPrompts], since_s: float | None = None
) -> CurrentPrompt | Variation:
    """Return the prompt that all recent conversations have, or else two that differ.

    A change counts as a release once it has lasted. Until then it looks just like one user's
    conversations following another's. A name or a date must last for longer than a rewording.

    Args:
        since_s: The start of the period that is tried. A rewording before it need not have lasted.
    """
    text = newest_first[0].texts[0]
    streak = list(itertools.takewhile(lambda seen: seen.texts == (text,), newest_first))
    if len(streak) == len(newest_first):
        return CurrentPrompt(text, None)
    before = newest_first[len(streak)]
    other = next(seen for seen in before.texts if seen != text)
    if len(streak) < _MIN_RELEASE_CONVERSATIONS:
        return Variation(text, other)
    has_lasted = streak[0].began_s - streak[-1].began_s >= _LONGEST_VALUE_S
    is_past = since_s is not None and before.began_s < since_s
    is_settled = is_past or len(streak) >= SETTLED_CONVERSATIONS
    if has_lasted or (is_settled and _is_reworded(text, other)):
        return CurrentPrompt(text, before.began_s)
    return Variation(text, other)


def _is_reworded(one: str, other: str) -> bool:
    """Return whether two prompts differ in a longer passage than a name or a date would fill."""
    changes = difflib.SequenceMatcher(None, one.split(), other.split()).get_opcodes()
    return any(
        max(end - start, other_end - other_start) > _MAX_VALUE_WORDS
        for kind, start, end, other_start, other_end in changes
        if kind != "equal"
    )
