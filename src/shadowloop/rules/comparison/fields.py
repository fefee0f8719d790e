"""Comparison of two JSON values field by field, with tolerances for numbers and rules for prose."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from shadowloop.records.matching import MatchSettings, Tolerance
from shadowloop.records.privacy import contains_shared_mask
from shadowloop.rules.comparison.arguments import MAX_LOOSE_PAIRS, matches, name_words, unpaired
from shadowloop.rules.comparison.prose import compare_prose
from shadowloop.rules.comparison.words import content_words
from shadowloop.rules.masking.patterns import digits_of, is_card

_MISSING = object()
_MAX_REORDERED_ITEMS = 12
_MAX_CHOICE_WORDS = 4
_MIN_PROSE_WORDS = 4
_MAX_NOTE_CHARS = 300

ValueStyle = Literal["code", "prose", "reason", "value"]
_NAMES_BY_STYLE: dict[ValueStyle, str] = {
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
_STYLE_BY_NAME = {name: style for style, names in _NAMES_BY_STYLE.items() for name in names.split()}

_UNSPACED_SENTENCE = re.compile(r"[\u0e00-\u0eff\u3040-\u30ff\u4e00-\u9fff]{8}")
_SENTENCE_MARK = re.compile(r"[.,!\u3002]")
_BUILT_IN_MASK = re.compile(r"(\[masked:(?:card|secret)(?::\w+)?\])")
_INDENTATION = re.compile(r"\n[ \t]")


class ArgumentDifference(NamedTuple):
    """One argument that differs between two calls of a tool, or is not known to be the same."""

    tool: str
    argument: str
    """The path of keys, with dots between and no list indices. Empty for the whole value."""
    differs: bool | None
    """True on firm grounds, and None for unknown."""
    kind: Literal["value", "text", "mask"]
    """What differs. A judge or a person can settle a "text", but nobody can settle a "mask".

    In a "mask", both sides hold a mask that was made without a key, or one side's mask may hide the
    other's value.
    """
    direction: int
    """For numbers, +1 if the candidate's is larger and -1 if it is smaller."""
    reference: str
    candidate: str

    @property
    def may_be_rewording(self) -> bool:
        """Whether this is prose with no firm difference, and not a command, a list or an id."""
        texts = [self.reference, self.candidate]
        is_nested = any(text.startswith(("[", "{")) and text.endswith(("]", "}")) for text in texts)
        return not self.differs and not is_nested and style_of(self.argument, texts) == "prose"


@dataclass(frozen=True, slots=True)
class FieldComparer:
    """Finds the differences between the parsed arguments of two calls of `tool`."""

    tool: str
    agent: MatchSettings
    choices: Collection[str] = ()
    """The `tool.argument` paths that are never prose."""
    is_reply: bool = False
    """Whether the values are structured replies, in which every field is part of the answer."""

    def differences(
        self, reference: Any, candidate: Any, path: str = ""
    ) -> Iterator[ArgumentDifference]:
        """Yield the fields under `path` that are different or unknown."""
        if isinstance(reference, dict) and isinstance(candidate, dict):
            for key in sorted(reference.keys() | candidate.keys()):
                values = reference.get(key, _MISSING), candidate.get(key, _MISSING)
                yield from self.differences(*values, f"{path}.{key}" if path else key)
        elif is_close(reference, candidate, self._full_path(path), self.agent) or _are_both_nan(
            reference, candidate
        ):
            if contains_shared_mask(_as_text(reference)):
                yield self._difference(reference, candidate, path, None)
        elif _may_hide(reference, candidate) or _may_hide(candidate, reference):
            shown = _as_text(reference), _as_text(candidate)
            yield ArgumentDifference(self.tool, path, None, "mask", 0, *shown)
        elif _loose_form(reference) == _loose_form(candidate):
            yield self._difference(reference, candidate, path, None)
        elif (
            isinstance(reference, list)
            and isinstance(candidate, list)
            and len(reference) == len(candidate)
        ):
            yield from self._list_differences(reference, candidate, path)
        else:
            yield from self._value_differences(reference, candidate, path)

    def _list_differences(
        self, reference: list[Any], candidate: list[Any], path: str
    ) -> list[ArgumentDifference]:
        """Compare items in order, unless another order leaves no firm difference."""
        indexes = range(len(reference))
        in_order = [
            list(self.differences(reference[index], candidate[index], path)) for index in indexes
        ]

        def fits(one: int, other: int) -> bool:
            found = self.differences(reference[one], candidate[other], path)
            return not any(
                difference.differs for difference in (in_order[one] if one == other else found)
            )

        may_be_reordered = len(reference) <= _MAX_REORDERED_ITEMS and not all(
            map(fits, indexes, indexes)
        )
        if may_be_reordered and unpaired(indexes, indexes, fits) == ([], []):
            return [self._difference(reference, candidate, path, None)]
        return [difference for found in in_order for difference in found]

    def _value_differences(
        self, reference: Any, candidate: Any, path: str
    ) -> Iterator[ArgumentDifference]:
        texts = [_longest_text(value) for value in (reference, candidate) if _loose_form(value)]
        is_firm = self._full_path(path) in self.choices or (self.is_reply and len(texts) == 1)
        style = "value" if is_firm else style_of(path, texts)
        if style == "value":
            are_numbers = {type(reference), type(candidate)} <= {int, float}
            direction = (candidate > reference) - (candidate < reference) if are_numbers else 0
            shown = _as_text(reference), _as_text(candidate)
            yield ArgumentDifference(self.tool, path, True, "value", direction, *shown)
        elif style == "code" or texts != [
            reference,
            candidate,
        ]:  # A note may be a list, or left out.
            yield self._difference(reference, candidate, path, None)
        else:
            yield from self._prose_differences(reference, candidate, path)

    def _prose_differences(
        self, reference: str, candidate: str, path: str
    ) -> Iterator[ArgumentDifference]:
        found = compare_prose(reference, candidate)
        is_document = not self.is_reply and min(len(reference), len(candidate)) > _MAX_NOTE_CHARS
        if is_document and found.reason in ("date", "negation"):
            # A model that drafts a document chooses many such details itself, and one of them
            # is too little to call the whole call wrong.
            yield self._difference(reference, candidate, path, None)
        elif found.differs is not False:
            yield self._difference(reference, candidate, path, found.differs, found.direction)
        elif contains_shared_mask(reference) or _INDENTATION.search(reference + candidate):
            # Spacing means nothing in prose, but an indented text may be a program.
            yield self._difference(reference, candidate, path, None)

    def _difference(
        self, reference: Any, candidate: Any, path: str, differs: bool | None, direction: int = 0
    ) -> ArgumentDifference:
        shown = _as_text(reference), _as_text(candidate)
        is_masked = not differs and all(map(contains_shared_mask, shown))
        kind: Literal["mask", "text"] = "mask" if is_masked else "text"
        return ArgumentDifference(self.tool, path, differs, kind, direction, *shown)

    def _full_path(self, path: str) -> str:
        return f"{self.tool}.{path}" if path else self.tool


def is_close(reference: Any, candidate: Any, path: str, agent: MatchSettings) -> bool:
    """Return whether two JSON values are equal, apart from numbers within their tolerance.

    `path` is the tool's name and the keys down to these values, joined by dots.
    """
    if isinstance(reference, dict) and isinstance(candidate, dict):
        return reference.keys() == candidate.keys() and all(
            is_close(reference[key], candidate[key], f"{path}.{key}", agent) for key in reference
        )
    if isinstance(reference, list) and isinstance(candidate, list):
        return len(reference) == len(candidate) and _has_close_items(
            reference, candidate, path, agent
        )
    if not (_is_number(reference) and _is_number(candidate)):
        return type(reference) is type(candidate) and bool(reference == candidate)
    tolerance = _tolerance(path, agent)
    # The arithmetic is decimal, since 10.01 - 10.00 must not come out above 0.01.
    allowed = _exact(tolerance.absolute) + _exact(tolerance.share) * abs(_exact(reference))
    return abs(_exact(reference) - _exact(candidate)) <= allowed


def argument_schemas(tools_json: str | None) -> dict[str, dict[str, Any]]:
    """Return the JSON Schema of each tool's arguments, from the tools' definitions."""
    try:
        definitions = [tool.get("function", tool) for tool in json.loads(tools_json or "[]")]
        schemas = {
            tool.get("name"): tool.get("parameters") or tool.get("input_schema")
            for tool in definitions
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
            path
            for name, schema in schemas.items()
            for path in _restricted_paths(schema, name, schema)
        )
    except (TypeError, AttributeError, RecursionError):
        return frozenset()


def is_sentence(text: str) -> bool:
    """Return whether a value is long enough to be prose, and is not indented like a program."""
    return _has_several_words(text) and not _INDENTATION.search(text)


def _has_close_items(
    reference: list[Any], candidate: list[Any], path: str, agent: MatchSettings
) -> bool:
    def fits(one: Any, other: Any) -> bool:
        return is_close(one, other, path, agent)

    if matches(path, agent.unordered_arguments) and len(reference) ** 2 <= MAX_LOOSE_PAIRS:
        # They come sorted as text, which does not line them up: there 10.0 is before 9.99.
        return unpaired(reference, candidate, fits) == ([], [])
    return all(map(fits, reference, candidate))


def _tolerance(path: str, agent: MatchSettings) -> Tolerance:
    """Return the tolerance of the most specific glob, so that a wide one hides no narrow one."""
    globs = [glob for glob in agent.tolerances if fnmatchcase(path, glob)]
    if not globs:
        return Tolerance()
    return agent.tolerances[max(globs, key=lambda glob: (len(glob.replace("*", "")), glob))]


def _is_number(value: object) -> bool:
    return type(value) in (int, float) and Decimal(str(value)).is_finite()


def _exact(number: float) -> Decimal:
    return Decimal(str(number))


def _restricted_paths(
    schema: Any, path: str, root: Any, followed: tuple[str, ...] = ()
) -> Iterator[str]:
    """Yield the paths under a schema that have an enum, a constant, a pattern or a format."""
    if not isinstance(schema, dict):
        return
    if schema.keys() & {"enum", "const", "pattern", "format"}:
        yield path
    # A limit on nested references keeps a recursive schema from taking exponential time.
    if (
        isinstance(pointer := schema.get("$ref"), str)
        and pointer not in followed
        and len(followed) < 4
    ):
        target = root
        for key in pointer.split("/")[1:]:
            target = target.get(key, {})
        yield from _restricted_paths(target, path, root, (*followed, pointer))
    for key, inner in (schema.get("properties") or {}).items():
        yield from _restricted_paths(inner, f"{path}.{key}", root, followed)
    variants = (variant for key in ("anyOf", "oneOf", "allOf") for variant in schema.get(key) or ())
    for inner in (schema.get("items"), *variants):
        yield from _restricted_paths(inner, path, root, followed)


def _has_several_words(text: str) -> bool:
    words = text.split(maxsplit=_MIN_PROSE_WORDS)
    return len(words) >= _MIN_PROSE_WORDS or _UNSPACED_SENTENCE.search(text) is not None


def style_of(path: str, values: Sequence[str | None]) -> ValueStyle:
    """Return how to compare a field, from the last word of its name and from its values."""
    texts = [text for text in values if text is not None]
    if len(texts) < len(values):
        return "value"
    name = "".join(name_words(path.rpartition(".")[2])[-1:])
    style = _STYLE_BY_NAME.get(name) or _STYLE_BY_NAME.get(name.removesuffix("s"))
    word_count = max(len(text.split()) for text in texts)
    if name == "code" and word_count == 1:  # A `zip_code` is not a program.
        return "value"
    if style == "reason":
        # Options in a list are short and distinct, while a rewording keeps some of its words.
        words = [set(content_words(text)) for text in texts]
        is_distinct = len(texts) == 2 and words[0].isdisjoint(words[1])
        is_short = word_count <= _MAX_CHOICE_WORDS and not any(map(_SENTENCE_MARK.search, texts))
        return "value" if is_short and (is_distinct or word_count == 1) else "prose"
    return style or ("prose" if any(map(_has_several_words, texts)) else "value")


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
    for index in range(0, len(parts), 2):
        mask, after = parts[index : index + 2]
        is_last = index + 2 == len(parts)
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


def _are_both_nan(reference: Any, candidate: Any) -> bool:
    return bool(reference != reference and candidate != candidate)


def _as_text(value: Any) -> str:
    if value is _MISSING:
        return "(absent)"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
