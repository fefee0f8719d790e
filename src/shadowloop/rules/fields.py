"""Compare two JSON values field by field: a call's arguments, or a structured reply."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from shadowloop.records.config import Agent
from shadowloop.records.privacy import holds_shared_mask
from shadowloop.rules.matching import unpaired
from shadowloop.rules.prose import compare_prose
from shadowloop.rules.sensitive.cards import digits_of, is_card
from shadowloop.rules.tolerances import is_close
from shadowloop.rules.words import content_words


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
_MOST_REORDERED_ITEMS = 12
_MOST_CHOICE_WORDS = 4
_LEAST_PROSE_WORDS = 4
_MOST_NOTE_CHARS = 300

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
    agent: Agent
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

        may_be_reordered = len(theirs) <= _MOST_REORDERED_ITEMS and not all(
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
        is_document = not self.is_reply and min(len(theirs), len(ours)) > _MOST_NOTE_CHARS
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
    words = text.split(maxsplit=_LEAST_PROSE_WORDS)
    return len(words) >= _LEAST_PROSE_WORDS or _UNSPACED_SENTENCE.search(text) is not None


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
        is_short = word_count <= _MOST_CHOICE_WORDS and not any(map(_SENTENCE_MARK.search, texts))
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
