"""Whether recorded system prompts vary, in which case one text cannot stand in for them all.

What varies is usually retrieved context, a date or a user's name. A candidate without it answers
differently, and would be rejected for that and not for its own wording.
"""

import itertools
import os
import re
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
"""After so many conversations with one prompt, it no longer matters what came before."""

_MIN_RELEASE_CONVERSATIONS = 5
_MAX_RECENT_RELEASES = 3
_LONGEST_DATE_S = 32 * 86_400  # A prompt may name only the month.
_QUOTED = 40
_DATE = re.compile(
    r"\d{1,4}(?:[-/.\u5e74\u6708] ?\d{1,4}){2}|\d\d?:\d\d(?::\d\d)?|\d{4}-\d\d\b"
    r"|\b\d\d?(?:st|nd|rd|th|\.)? (?:\w+ ){1,3}\d{4}"
    r"|(?:\d\d?\w{0,2} )?\b(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\b"
    r"(?:[ ,.]+\d{1,4}\w{0,2}){0,2}"
    r"|\b(?:mon|tue|wed|thu|fri|sat|sun)(?:[a-z]{0,3}day)?\b",
    re.IGNORECASE,
)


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


def current_prompt(newest_first: Sequence[ConversationPrompts]) -> CurrentPrompt | Variation:
    """Return the prompt that all recent conversations have, or else two that differ.

    A change that was made once and then kept is a release. One that only moves a date is not.
    """
    text = newest_first[0].texts[0]
    streak = list(itertools.takewhile(lambda each: each.texts == (text,), newest_first))
    if len(streak) == len(newest_first):
        return CurrentPrompt(text, None)
    before = newest_first[len(streak)]
    other = next(each for each in before.texts if each != text)
    is_new_date = _DATE.sub("", text) == _DATE.sub("", other)
    if is_new_date and newest_first[0].began_s - before.began_s < _LONGEST_DATE_S:
        return Variation(text, other)
    if len(streak) >= SETTLED_CONVERSATIONS or _are_releases(newest_first[:SETTLED_CONVERSATIONS]):
        return CurrentPrompt(text, before.began_s)
    return Variation(text, other)


def _are_releases(recent: Sequence[ConversationPrompts]) -> bool:
    """Return whether a few prompts followed one another, each for a while and none twice."""
    stretches = [
        (texts, len(list(group))) for texts, group in itertools.groupby(recent, lambda c: c.texts)
    ]
    # A conversation that went on during a release has both prompts.
    stretches[1:] = [(texts, length) for texts, length in stretches[1:] if len(texts) == 1]
    prompts = {text for conversation in recent for text in conversation.texts}
    is_long = [length >= _MIN_RELEASE_CONVERSATIONS for _, length in stretches]
    return len(prompts) == len(stretches) <= _MAX_RECENT_RELEASES and all(is_long[:-1] or is_long)
