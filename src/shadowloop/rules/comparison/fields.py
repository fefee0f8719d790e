"""Comparison of prose, and of two JSON values field by field."""

import json
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from shadowloop.records.matching import MatchSettings, Tolerance
from shadowloop.records.privacy import holds_shared_mask
from shadowloop.rules.comparison.arguments import MAX_LOOSE_PAIRS, matches, unpaired
from shadowloop.rules.comparison.mentions import conflict, facts_in
from shadowloop.rules.comparison.words import content_words, contradicts, is_other_language
from shadowloop.rules.masking.patterns import digits_of, is_card


def is_close(theirs: Any, ours: Any, path: str, agent: MatchSettings) -> bool:
    """`path` is the tool's name and the keys down to these values, with dots between."""
    if isinstance(theirs, dict) and isinstance(ours, dict):
        return theirs.keys() == ours.keys() and all(
            is_close(theirs[key], ours[key], f"{path}.{key}", agent) for key in theirs
        )
    if isinstance(theirs, list) and isinstance(ours, list):
        return len(theirs) == len(ours) and _has_close_items(theirs, ours, path, agent)
    if not (_is_number(theirs) and _is_number(ours)):
        return type(theirs) is type(ours) and bool(theirs == ours)
    tolerance = _tolerance(path, agent)
    # In decimal, since 10.01 - 10.00 must not come out above 0.01.
    allowed = _exact(tolerance.absolute) + _exact(tolerance.share) * abs(_exact(theirs))
    return abs(_exact(theirs) - _exact(ours)) <= allowed


def _has_close_items(theirs: list[Any], ours: list[Any], path: str, agent: MatchSettings) -> bool:
    def fits(one: Any, other: Any) -> bool:
        return is_close(one, other, path, agent)

    if matches(path, agent.unordered_arguments) and len(theirs) ** 2 <= MAX_LOOSE_PAIRS:
        # They come sorted as text, which does not line them up: there 10.0 is before 9.99.
        return unpaired(theirs, ours, fits) == ([], [])
    return all(map(fits, theirs, ours))


def _tolerance(path: str, agent: MatchSettings) -> Tolerance:
    """The glob that spells out the most counts, so a wide default hides no narrower one."""
    globs = [glob for glob in agent.tolerances if fnmatchcase(path, glob)]
    if not globs:
        return Tolerance()
    return agent.tolerances[max(globs, key=lambda glob: (len(glob.replace("*", "")), glob))]


def _is_number(value: object) -> bool:
    return type(value) in (int, float) and Decimal(str(value)).is_finite()


def _exact(number: float) -> Decimal:
    return Decimal(str(number))


# Compare two pieces of prose without a model.
#
# Two texts are the same only if they are equal once normalised, and different only on firm
# grounds. Everything else is unknown: shared words say nothing about a changed fact.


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
_MAX_REFUSAL_CHARS = 500
# After an article, capitals often mark a heading or a department, as in "our Support Team".
_NAME = re.compile(
    r"\b(?!(?:the|an?|y?our)\b)([a-z]+) ((?:[A-Z][a-z]\w*\.? ){0,3}[A-Z][a-z]\w*+)"
    r"(?= ([a-z]+)|[.,!;]|$)"
)

# Of longer texts only the changed sentences are searched, which bounds the time.
_MAX_SEARCHED_CHARS = 20_000


def normalize_prose(text: str) -> str:
    """Return `text` without its spacing, bold type, typography, opening capitals and last stop."""
    if "```" in text:  # In code, spacing and capitals have meaning.
        return text.strip()
    text = " ".join(_plain(text).split())
    text = _SENTENCE_START.sub(lambda word: word[0].lower(), text)
    return text[:-1] if text[-2:-1].isalnum() and text[-1] in ".!" else text


def is_refusal(text: str) -> bool:
    """Return whether the reply as a whole declines to help."""
    if len(text) > _MAX_REFUSAL_CHARS:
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
    if max(len(theirs), len(ours)) > _MAX_SEARCHED_CHARS:
        theirs, ours = _changed_sentences(theirs, ours), _changed_sentences(ours, theirs)
        if max(len(theirs), len(ours)) > _MAX_SEARCHED_CHARS:
            return UNKNOWN
    if found := conflict(facts_in(theirs), facts_in(ours)):
        return TextComparison(True, *found)
    if _places_of_own_names(theirs, ours) & _places_of_own_names(ours, theirs):
        return TextComparison(True, "id")
    return TextComparison(True, "negation") if contradicts(theirs, ours) else UNKNOWN


def _refuses_alone(text: str, other: str) -> bool:
    if not is_refusal(text) or is_refusal(other):
        return False
    opening = other[:_MAX_REFUSAL_CHARS]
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


class ArgumentDifference(NamedTuple):
    """One argument that differs between two calls of a tool, or is not known to be the same."""

    tool: str
    argument: str
    """The path of keys, with dots between and no list indices. Empty for the whole value."""
    differs: bool | None
    """True on firm grounds, and None for unknown."""
    kind: Literal["value", "text", "mask"]
    """A judge or a person can settle a "text". Nobody can settle a "mask", in which both
    sides hold a mask that was made without a key, or one side's mask may be the other's value."""
    direction: int
    """For numbers, +1 if the candidate's is larger and -1 if it is smaller."""
    reference: str
    candidate: str

    @property
    def may_be_rewording(self) -> bool:
        """Whether this is prose with no firm difference, and not a command, a list or an id."""
        texts = [self.reference, self.candidate]
        is_nested = any(text.startswith(("[", "{")) and text.endswith(("]", "}")) for text in texts)
        return not self.differs and not is_nested and _role(self.argument, texts) == "prose"


_MISSING = object()
_MAX_REORDERED_ITEMS = 12
_MAX_CHOICE_WORDS = 4
_MIN_PROSE_WORDS = 4
_MAX_NOTE_CHARS = 300

_Role = Literal["code", "prose", "reason", "value"]
_NAMES: dict[_Role, str] = {
    "code": "command cmd script code sql query queries q search keyword expression regex pattern "
    "filter jql graphql patch diff",
    "prose": "note subject summary body message msg text content description comment title memo "
    "explanation detail feedback thought reasoning rationale justification instruction question "
    "prompt reply remark caption",
    "reason": "reason cause",
    "value": "id name path file filename directory url email address street city country phone "
    "recipient to cc bcc user password token key amount date time status state category "
    "type kind priority label tag intent",
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names.split()}
_NAME_PART = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_UNSPACED_SENTENCE = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u4e00-\u9fff]{8}")
_SENTENCE_MARK = re.compile(r"[.,!\u3002]")
_BUILT_IN_MASK = re.compile(r"(\[masked:(?:card|secret)(?::\w+)?\])")
_INDENTATION = re.compile(r"\n[ \t]")


@dataclass(frozen=True, slots=True)
class FieldComparer:
    """Finds the differences between the parsed arguments of two calls of `tool`."""

    tool: str
    agent: MatchSettings
    choices: Collection[str] = ()
    """The `tool.argument` paths that are never prose."""
    is_reply: bool = False
    """Whether the values are structured replies, in which every field is part of the answer."""

    def differences(self, theirs: Any, ours: Any, path: str = "") -> Iterator[ArgumentDifference]:
        """Yield the fields under `path` that are different or unknown."""
        if isinstance(theirs, dict) and isinstance(ours, dict):
            for key in sorted(theirs.keys() | ours.keys()):
                values = theirs.get(key, _MISSING), ours.get(key, _MISSING)
                yield from self.differences(*values, f"{path}.{key}" if path else key)
        elif is_close(theirs, ours, self._full(path), self.agent) or _is_nan(theirs, ours):
            if holds_shared_mask(_as_text(theirs)):
                yield self._difference(theirs, ours, path, None)
        elif _may_hide(theirs, ours) or _may_hide(ours, theirs):
            shown = _as_text(theirs), _as_text(ours)
            yield ArgumentDifference(self.tool, path, None, "mask", 0, *shown)
        elif _loose_form(theirs) == _loose_form(ours):
            yield self._difference(theirs, ours, path, None)
        elif isinstance(theirs, list) and isinstance(ours, list) and len(theirs) == len(ours):
            yield from self._of_lists(theirs, ours, path)
        else:
            yield from self._of_values(theirs, ours, path)

    def _of_lists(self, theirs: list[Any], ours: list[Any], path: str) -> list[ArgumentDifference]:
        """Compare items in order, unless another order leaves no firm difference."""
        places = range(len(theirs))
        in_order = [list(self.differences(theirs[place], ours[place], path)) for place in places]

        def fits(one: int, other: int) -> bool:
            found = self.differences(theirs[one], ours[other], path)
            return not any(each.differs for each in (in_order[one] if one == other else found))

        may_be_reordered = len(theirs) <= _MAX_REORDERED_ITEMS and not all(
            map(fits, places, places)
        )
        if may_be_reordered and unpaired(places, places, fits) == ([], []):
            return [self._difference(theirs, ours, path, None)]
        return [each for found in in_order for each in found]

    def _of_values(self, theirs: Any, ours: Any, path: str) -> Iterator[ArgumentDifference]:
        texts = [_longest_text(value) for value in (theirs, ours) if _loose_form(value)]
        is_firm = self._full(path) in self.choices or (self.is_reply and len(texts) == 1)
        role = "value" if is_firm else _role(path, texts)
        if role == "value":
            are_numbers = {type(theirs), type(ours)} <= {int, float}
            direction = (ours > theirs) - (ours < theirs) if are_numbers else 0
            shown = _as_text(theirs), _as_text(ours)
            yield ArgumentDifference(self.tool, path, True, "value", direction, *shown)
        elif role == "code" or texts != [theirs, ours]:  # A note may be a list, or left out.
            yield self._difference(theirs, ours, path, None)
        else:
            yield from self._of_prose(theirs, ours, path)

    def _of_prose(self, theirs: str, ours: str, path: str) -> Iterator[ArgumentDifference]:
        found = compare_prose(theirs, ours)
        is_document = not self.is_reply and min(len(theirs), len(ours)) > _MAX_NOTE_CHARS
        if is_document and found.reason in ("date", "negation"):
            # A model that drafts a document chooses many such details itself, and one of them
            # is too little to call the whole call wrong.
            yield self._difference(theirs, ours, path, None)
        elif found.differs is not False:
            yield self._difference(theirs, ours, path, found.differs, found.direction)
        elif holds_shared_mask(theirs) or _INDENTATION.search(theirs + ours):
            # Spacing means nothing in prose, but an indented text may be a program.
            yield self._difference(theirs, ours, path, None)

    def _difference(
        self, theirs: Any, ours: Any, path: str, differs: bool | None, direction: int = 0
    ) -> ArgumentDifference:
        shown = _as_text(theirs), _as_text(ours)
        is_masked = not differs and all(map(holds_shared_mask, shown))
        kind: Literal["mask", "text"] = "mask" if is_masked else "text"
        return ArgumentDifference(self.tool, path, differs, kind, direction, *shown)

    def _full(self, path: str) -> str:
        return f"{self.tool}.{path}" if path else self.tool


def argument_schemas(tools_json: str | None) -> dict[str, dict[str, Any]]:
    """Return the JSON Schema of each tool's arguments, from the tools' definitions."""
    try:
        definitions = [tool.get("function", tool) for tool in json.loads(tools_json or "[]")]
        schemas = {
            each.get("name"): each.get("parameters") or each.get("input_schema")
            for each in definitions
        }
    except (ValueError, TypeError, AttributeError, RecursionError):
        return {}
    return {name: schema for name, schema in schemas.items() if isinstance(schema, dict)}


@lru_cache(maxsize=64)
def choice_arguments(tools_json: str | None) -> frozenset[str]:
    """Return the `tool.argument` paths that tool definitions restrict, and so are never prose."""
    schemas = argument_schemas(tools_json)
    try:
        return frozenset(
            path for name, schema in schemas.items() for path in _restricted(schema, name, schema)
        )
    except (TypeError, AttributeError, RecursionError):
        return frozenset()


def _restricted(schema: Any, path: str, root: Any, seen: tuple[str, ...] = ()) -> Iterator[str]:
    if not isinstance(schema, dict):
        return
    if schema.keys() & {"enum", "const", "pattern", "format"}:
        yield path
    # A limit on nested references keeps a recursive schema from taking exponential time.
    if isinstance(pointer := schema.get("$ref"), str) and pointer not in seen and len(seen) < 4:
        target = root
        for key in pointer.split("/")[1:]:
            target = target.get(key, {})
        yield from _restricted(target, path, root, (*seen, pointer))
    for key, inner in (schema.get("properties") or {}).items():
        yield from _restricted(inner, f"{path}.{key}", root, seen)
    variants = (each for key in ("anyOf", "oneOf", "allOf") for each in schema.get(key) or ())
    for inner in (schema.get("items"), *variants):
        yield from _restricted(inner, path, root, seen)


def is_sentence(text: str) -> bool:
    """Return whether a value is long enough to be prose, and is not indented like a program."""
    return _has_several_words(text) and not _INDENTATION.search(text)


def _has_several_words(text: str) -> bool:
    words = text.split(maxsplit=_MIN_PROSE_WORDS)
    return len(words) >= _MIN_PROSE_WORDS or _UNSPACED_SENTENCE.search(text) is not None


def _role(path: str, values: Sequence[str | None]) -> _Role:
    """Return how to compare a field, from the last word of its name and from its values."""
    texts = [text for text in values if text is not None]
    if len(texts) < len(values):
        return "value"
    name = "".join(_NAME_PART.findall(path.rpartition(".")[2])[-1:]).lower()
    role = _ROLES.get(name) or _ROLES.get(name.removesuffix("s"))
    word_count = max(len(text.split()) for text in texts)
    if name == "code" and word_count == 1:  # A `zip_code` is not a program.
        return "value"
    if role == "reason":
        # Options in a list are short and distinct, while a rewording keeps some of its words.
        words = [set(content_words(text)) for text in texts]
        is_distinct = len(texts) == 2 and words[0].isdisjoint(words[1])
        is_short = word_count <= _MAX_CHOICE_WORDS and not any(map(_SENTENCE_MARK.search, texts))
        return "value" if is_short and (is_distinct or word_count == 1) else "prose"
    return role or ("prose" if any(map(_has_several_words, texts)) else "value")


def _longest_text(value: Any) -> str | None:
    """Return a string, or the longest of a list of strings. Any other value gives None."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return str(max(value, key=len))
    return value if isinstance(value, str) else None


def _loose_form(value: Any) -> str:
    """Return a value as text in which letter case, list order and empty values do not show."""
    if isinstance(value, dict):
        items = [f"{key!r}:{form}" for key in value if (form := _loose_form(value[key]))]
        return "{" + ",".join(sorted(items)) + "}" if items else ""
    if isinstance(value, list):
        items = [_loose_form(item) for item in value]
        if all(isinstance(item, str) and "@" in item for item in value):
            items = list(set(items))  # An address that is listed twice gets one message.
        return "[" + ",".join(sorted(items)) + "]" if items else ""
    if isinstance(value, str):
        return repr(value.casefold()) if value.strip() else ""
    return "" if value is None or value is _MISSING else repr(value)


def _may_hide(masked: Any, clear: Any) -> bool:
    """Return whether a value could be another one with its cards or secrets masked.

    A number is a card in one place and an id in another, and releases differ in what they mask.
    """
    if not isinstance(masked, str) or "[masked:" not in masked or type(clear) not in (str, int):
        return False
    text = str(clear)
    start, *parts = _BUILT_IN_MASK.split(masked)
    if not parts or not text.startswith(start):
        return False
    position, hides = len(start), False
    for place in range(0, len(parts), 2):
        mask, after = parts[place : place + 2]
        is_last = place + 2 == len(parts)
        end = len(text) - len(after) if is_last else text.find(after, position + 1)
        value = text[position:end]
        if end <= position or not text.startswith(after, end):
            return False
        if value != mask:
            is_card_mask = mask.startswith("[masked:card")
            if "[masked:" in value or (is_card_mask and not is_card(digits_of(value))):
                return False
            hides = True
        position = end + len(after)
    return hides


def _is_nan(theirs: Any, ours: Any) -> bool:
    return bool(theirs != theirs and ours != ours)


def _as_text(value: Any) -> str:
    if value is _MISSING:
        return "(absent)"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
