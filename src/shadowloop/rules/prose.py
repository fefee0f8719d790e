"""Compare two pieces of prose without a model.

Two texts are the same only if they are equal once normalised, and different only on firm
grounds. Everything else is unknown: shared words say nothing about a changed fact.
"""

import re
import unicodedata
from dataclasses import dataclass

from shadowloop.rules.facts import conflict, facts_in
from shadowloop.rules.words import content_words, is_other_language, words_in


@dataclass(frozen=True, slots=True)
class TextComparison:
    """Whether two texts say the same thing."""

    differs: bool | None
    """None is unknown."""
    reason: str | None = None
    """Where they differ, in a word that quotes neither text: "refusal", "empty", "language",
    "format", "number", "date", "id", "field" or "negation"."""
    direction: int = 0
    """+1 if the conflicting numbers are all larger in the candidate, -1 if all smaller, else 0."""


SAME = TextComparison(False)
UNKNOWN = TextComparison(None)

_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014\u2212\u00a0\u202f", "''\"\"---  ")
_BOLD = re.compile(r"(?<![\w*])\*\*(?=\S)([^*\n]{1,200})\*\*(?![\w*])")
_SENTENCE_START = re.compile(r"(?:^|(?<=[.!?] ))[A-Z][a-z]*\b")
_REFUSAL = re.compile(
    r"\b(?:i|we)(?: am| are|'m|'re)? (?:can't|cannot|can not|won't|will not|unable to|not able to)"
    r" (?:help|assist|comply|answer|do that)"
)


def normalize_prose(text: str) -> str:
    """Return `text` without its spacing, bold type, typography, opening capitals and last stop."""
    text = " ".join(_plain(text).split())
    text = _SENTENCE_START.sub(lambda word: word[0].lower(), text)
    return text[:-1] if text[-2:-1].isalnum() and text[-1] in ".!" else text


def is_refusal(text: str) -> bool:
    """Return whether the reply as a whole declines to help."""
    return len(text) < 200 and _REFUSAL.search(_plain(text).lower()) is not None


def compare_prose(reference: str, candidate: str) -> TextComparison:
    """Compare two texts that are not JSON."""
    if reference == candidate or normalize_prose(reference) == normalize_prose(candidate):
        return SAME
    theirs, ours = _plain(reference), _plain(candidate)
    if not theirs or not ours:
        return TextComparison(True, "empty")
    if is_other_language(theirs, ours):
        return TextComparison(True, "language")
    if is_refusal(theirs) != is_refusal(ours):
        return TextComparison(True, "refusal")
    if found := conflict(facts_in(theirs), facts_in(ours)):
        return TextComparison(True, *found)
    negated = ["not" in words_in(text) for text in (theirs, ours)]
    if negated[0] != negated[1] and content_words(theirs) == content_words(ours):
        return TextComparison(True, "negation")
    return UNKNOWN


def _plain(text: str) -> str:
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).translate(_TYPOGRAPHY)
    return _BOLD.sub(r"\1", text).strip()
