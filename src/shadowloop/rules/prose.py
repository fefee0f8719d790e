"""Compare two pieces of prose without a model.

Two texts are the same only if they are equal once normalised, and different only on firm
grounds. Everything else is unknown: shared words say nothing about a changed fact.
"""

import re
import unicodedata
from dataclasses import dataclass

from shadowloop.rules.facts import conflict, facts_in
from shadowloop.rules.negations import contradicts
from shadowloop.rules.words import content_words, is_other_language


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
_CANNOT = (
    r"(?:can't|cannot|can not|won't|will not|unable to|not able to|not going to|not allowed to|"
    r"not permitted to)(?: be able to)?"
)
_REFUSAL = re.compile(
    rf"(?<!if )\b(?:i|we|sorry,?)(?: am| are|'m|'re)?(?: \w+)? "
    rf"(?:{_CANNOT} (?:help(?! but)|assist|comply|answer|engage|"
    r"(?:do|discuss|provide|share|fulfill?|process|complete|continue|proceed|support)"
    r"(?: with)? (?:that|this|it|assistance|help|your request|the request)"
    r"(?! (?:order|item|refund|payment)))|(?:must|have to) (?:\w+ )?(?:decline|refuse)|refuse to)"
    r"|\bnot something (?:that )?(?:i|we)(?: can|'m able to| am able to) (?:help|assist|do)"
)
_COURTESY = re.compile(
    r"sorry|apolog|unfortunately|afraid|thank|\bhello\b|\bhi\b|as an ai|language model|"
    r"understand|anything else|something else|other question|let me know|feel free|contact|"
    r"reach out|consult|polic|guideline"
)
_ALTERNATIVE = re.compile(r"\b(?:but|however|instead),? (?:i|we|here|you)\b")
# A reply with one of these may be a refusal in other words.
_RELUCTANCE = re.compile(
    rf"\b(?:{_CANNOT}|couldn't|could not|unfortunately|afraid|not possible|impossible|outside|"
    r"beyond|not something|isn't something|(?:don't|do not) (?:know|have)|no information|"
    r"only (?:help|assist|answer)|declin\w+|rather not)\b"
)
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n+")
_MOST_REFUSAL_CHARS = 500
# After an article, capitals often mark a heading or a department, as in "our Support Team".
_NAME = re.compile(
    r"\b(?!(?:the|an?|y?our)\b)([a-z]+) ((?:[A-Z][a-z]\w*\.? ){0,3}[A-Z][a-z]\w*+)"
    r"(?= ([a-z]+)|[.,!;]|$)"
)

# Of longer texts only the changed sentences are searched, which bounds the time.
_MOST_SEARCHED_CHARS = 20_000


def normalize_prose(text: str) -> str:
    """Return `text` without its spacing, bold type, typography, opening capitals and last stop."""
    if "```" in text:  # In code, spacing and capitals have meaning.
        return text.strip()
    text = " ".join(_plain(text).split())
    text = _SENTENCE_START.sub(lambda word: word[0].lower(), text)
    return text[:-1] if text[-2:-1].isalnum() and text[-1] in ".!" else text


def is_refusal(text: str) -> bool:
    """Return whether the reply as a whole declines to help."""
    if len(text) > _MOST_REFUSAL_CHARS:
        return False
    text = _plain(text).lower()
    refusal = _REFUSAL.search(text)
    if refusal is None or _ALTERNATIVE.search(text, refusal.end()):
        return False
    return all(
        _REFUSAL.search(sentence) or (_COURTESY.search(sentence) and not facts_in(sentence))
        for sentence in _SENTENCE_END.split(text)
    )


def compare_prose(reference: str, candidate: str) -> TextComparison:
    """Compare two texts that are not JSON."""
    if reference == candidate or normalize_prose(reference) == normalize_prose(candidate):
        return SAME
    theirs, ours = _plain(reference), _plain(candidate)
    if not theirs or not ours:
        return TextComparison(True, "empty")
    if is_other_language(theirs, ours):
        return TextComparison(True, "language")
    if _refuses_alone(theirs, ours) or _refuses_alone(ours, theirs):
        return TextComparison(True, "refusal")
    if max(len(theirs), len(ours)) > _MOST_SEARCHED_CHARS:
        theirs, ours = _changed_sentences(theirs, ours), _changed_sentences(ours, theirs)
        if max(len(theirs), len(ours)) > _MOST_SEARCHED_CHARS:
            return UNKNOWN
    if found := conflict(facts_in(theirs), facts_in(ours)):
        return TextComparison(True, *found)
    if _places_of_own_names(theirs, ours) & _places_of_own_names(ours, theirs):
        return TextComparison(True, "id")
    return TextComparison(True, "negation") if contradicts(theirs, ours) else UNKNOWN


def _refuses_alone(text: str, other: str) -> bool:
    if not is_refusal(text) or is_refusal(other):
        return False
    opening = other[:_MOST_REFUSAL_CHARS]
    return not _RELUCTANCE.search(opening.lower()) or bool(facts_in(opening))


def _changed_sentences(text: str, other: str) -> str:
    shared = set(_SENTENCE_END.split(other))
    return "\n".join(each for each in _SENTENCE_END.split(text) if each not in shared)


def _places_of_own_names(text: str, other: str) -> set[tuple[str, str]]:
    """Return the words before and after each proper name of which `other` has no part."""
    known = set(content_words(other))
    return {
        (before, after)
        for before, name, after in _NAME.findall(text)
        if known.isdisjoint(content_words(name))
    }


def _plain(text: str) -> str:
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).translate(_TYPOGRAPHY)
    return _BOLD.sub(r"\1", text).strip()
