"""Find a conversation's personal values, by the fields that hold them and the words around them."""

import ast
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from itertools import pairwise

from shadowloop.formats.values import parse_json
from shadowloop.records.privacy import holds_mask
from shadowloop.rules.masking.patterns import EMAIL, PHONE
from shadowloop.server.facts.suites import SuiteCase
from shadowloop.server.replay.suite import shapes
from shadowloop.server.replay.suite.dates import first_date
from shadowloop.server.replay.suite.shapes import WORD, Kind, field_words, kind_of_field
from shadowloop.server.replay.suite.stand_ins import LOCAL_DIGITS, digits_of, folded

_LONGEST_VALUE, _LONGEST_REPR, _DEEPEST = 200, 100_000, 40
# `key: value`, `key="value"` and `<key>value`, in text that is not JSON or was cut short.
_LABELLED = re.compile(
    r"(?<!\w)([A-Za-z]\w{0,40}(?: [A-Za-z]\w{0,15}){0,2})[\\\"'*]{0,3} ?[:=>][ *\\]{0,4}"
    r"""(?=["']([^"'\\\n]{1,200})|([^\s"'{\[<][^\n,;|<&)}]{0,200}))"""
)
_ACCOUNT = re.compile(r"([^\W\d_]{2,30})[_.]([^\W\d_]{2,30})[_.]?\d*")


@dataclass
class PersonalValues:
    """`names` are single words, and `full_names` pairs of them. All text is `folded`."""

    names: set[str] = field(default_factory=set)
    full_names: set[tuple[str, str]] = field(default_factory=set)
    streets: set[str] = field(default_factory=set)
    codes: set[str] = field(default_factory=set)
    phones: set[str] = field(default_factory=set)
    birth_dates: set[date] = field(default_factory=set)

    @cached_property
    def openings(self) -> set[str]:
        """The first token of each street and code. Ask once all have been found."""
        return {shapes.TOKEN.findall(value)[0] for value in (*self.streets, *self.codes)}


def discover(cases: Iterable[SuiteCase], named: frozenset[str]) -> PersonalValues:
    """`cases` are trials of one case."""
    finder = _Finder(named)
    for case in cases:
        finder.read_case(case)
    return finder.found


def pooled(found: Iterable[PersonalValues]) -> PersonalValues:
    """What may be personal in whichever case it stands: not a short number, nor a common word."""
    known = PersonalValues()
    for each in found:
        known.names |= each.names - shapes.ALSO_WORDS
        known.full_names |= each.full_names
        known.streets |= {street for street in each.streets if street[0].isdecimal()}
        known.codes |= {code for code in each.codes if len(code) >= 5 and digits_of(code)}
        known.phones |= each.phones
        known.birth_dates |= each.birth_dates
    return known


class _Finder:
    def __init__(self, named: frozenset[str]) -> None:
        self.found = PersonalValues()
        self._named = named
        self._read: set[str] = set()

    def read_case(self, case: SuiteCase) -> None:
        self._value(case.labels)
        self._text(case.instructions or "")
        asked = case.greeting
        self._text(asked)
        for turn in case.turns:
            self._value(turn.context)
            self._text(turn.user)
            answer = shapes.NAME.fullmatch(turn.user.strip(" .!"))
            if answer and shapes.ASKS_FOR_NAME.search(asked):
                self._add("name", answer[0])
            if shapes.SECRET_NUMBER.search(f"{asked}\n{turn.user}"):
                self.found.codes.update(shapes.LONG_NUMBER.findall(turn.user))
            for step in turn.steps:
                asked = step.says
                self._text(asked)
        for call in (*case.calls, *case.other_reads):
            self._value(call.arguments, owner=call.tool)
            self._value(call.result, owner=call.tool)
        for write in case.criteria.writes or ():
            self._value(write.arguments, owner=write.tool)

    def _value(self, value: object, key: str = "", owner: str = "", depth: int = 0) -> None:
        """`owner` is the field or the tool that the value belongs to."""
        if depth > _DEEPEST or isinstance(value, bool):
            return
        if isinstance(value, dict):
            self._record(value, key or owner, depth)
        elif isinstance(value, (list, tuple)):
            for item in value:
                self._value(item, key, owner, depth + 1)
        elif isinstance(value, (str, int)):
            text = str(value)
            if (inner := _structure(text)) is not None:
                self._value(inner, key, owner, depth + 1)
                return
            if kind := kind_of_field(key, self._named):
                self._add(kind, text)
            elif _is_person(key) and shapes.FULL_NAME.fullmatch(text):
                self._add("name", text)
            self._text(text)

    def _record(self, record: dict[object, object], owner: str, depth: int) -> None:
        table = {str(key): value for key, value in record.items()}
        kinds = {key: kind_of_field(key, self._named) for key in table}
        is_person = _is_about_a_person(owner, kinds.values(), table)
        is_name = field_words(owner) == "name" or kind_of_field(owner, self._named) == "name"
        for key, value in table.items():
            words = field_words(key)
            names_them = (is_person and words in ("name", "display name")) or (
                is_name and words in ("first", "last", "middle", "given", "family")
            )
            if names_them and isinstance(value, str):
                self._add("name", value)
            self._value(value, "full_name" if names_them else key, "", depth + 1)
        parts = [value for key, value in table.items() if kinds[key] == "name"]
        if len(parts) > 1 and all(isinstance(part, str) for part in parts):
            self._add("name", " ".join(map(str, parts)))

    def _text(self, text: str) -> None:
        if len(text) < 5 or text in self._read:
            return
        self._read.add(text)
        for kind, pattern in shapes.IN_PROSE:
            for found in pattern.finditer(text):
                self._add(kind, found[1])
        for found in shapes.STREET.finditer(text):
            self._add("street", found[0])
        for found in PHONE.finditer(text):
            self._add("phone", found[0])
        for found in EMAIL.finditer(text) if "@" in text else ():
            if words := _ACCOUNT.fullmatch(folded(found[0].partition("@")[0])):
                self._add_full_name([words[1], words[2]])
        for found in _LABELLED.finditer(text):
            self._labelled(found[1], found[2], found[3])

    def _labelled(self, label: str, quoted: str | None, bare: str) -> None:
        """A value without quotes has no sure end, so only what has the right shape is taken."""
        kind = kind_of_field(label, self._named)
        value = quoted or bare.strip(" .*")
        if kind is None and (field_words(label) == "name" or _is_person(label)):
            is_listed = field_words(label) != "name" or not quoted
            if is_listed and shapes.FULL_NAME.fullmatch(value):
                self._add("name", value)
        elif kind == "name" and not quoted:
            if name := shapes.NAME.match(value):
                self._add(kind, name[0])
        elif kind and (quoted or digits_of(value[:20]) or field_words(label) in self._named):
            is_one_word = kind in ("code", "account") and not quoted
            self._add(kind, value.partition(" ")[0] if is_one_word else value)

    def _add(self, kind: Kind, value: str) -> None:
        if len(value) > _LONGEST_VALUE or holds_mask(value) or "@" in value:
            return
        value, found = _trimmed(folded(value)), self.found
        if kind == "name" and not digits_of(value):
            words = WORD.findall(value)
            found.names.update(word for word in words if _may_be_a_name(word))
            self._add_full_name(words)
        elif kind in ("name", "account"):
            account = _ACCOUNT.fullmatch(value)
            if account and all(map(_may_be_a_name, account.groups())):
                self._add("name", " ".join(account.groups()))
        elif kind == "street":
            self._add_street(value)
        elif kind == "phone" and len(digits_of(value)) >= LOCAL_DIGITS:
            found.phones.add(digits_of(value)[-LOCAL_DIGITS:])
        elif kind == "born" and (day := first_date(value)):
            found.birth_dates.add(day)
        elif kind == "code" and len(value) >= 3 and value not in shapes.NO_NAMES:
            found.codes.add(value)

    def _add_full_name(self, words: list[str]) -> None:
        self.found.full_names.update(pairwise(filter(_may_be_a_name, words)))

    def _add_street(self, address: str) -> None:
        """Its first line, also without the number, and the post code of a whole address."""
        line, *rest = (part.strip() for part in re.split(r"[,\n]", address))
        self.found.codes.update(re.findall(r"\b\d{5}\b", " ".join(rest)))
        line = _trimmed(shapes.UNIT.sub("", line))
        own = [word for word in WORD.findall(line) if word not in shapes.STREET_WORDS]
        if " " in line and (digits_of(line) or len(own) < len(WORD.findall(line))):
            self.found.streets.add(line)
            name = re.sub(r"^\d+\w? | \d+\w?$", "", line)
            if own and (" " in name or len(name) > 7):
                self.found.streets.add(name)


def _trimmed(text: str) -> str:
    return re.sub(r"^[\W_]+|[\W_]+$", "", text)


def _may_be_a_name(word: str) -> bool:
    return word not in shapes.NO_NAMES and (len(word) > 1 or not word.isascii())


def _is_person(field: str) -> bool:
    return field_words(field).rpartition(" ")[2].removesuffix("s") in shapes.PEOPLE


def _is_about_a_person(owner: str, kinds: Collection[Kind | None], keys: Iterable[str]) -> bool:
    """Whether a record's `name` is a person's, and not a product's or a plan's."""
    subject = re.sub(r" (?:details|info|profile|record|by .*)$", "", field_words(owner))
    has_email = any(field_words(key) in ("email", "e mail", "email address") for key in keys)
    return _is_person(subject) or has_email or "born" in kinds or "phone" in kinds


def _structure(text: str) -> object:
    """What a text holds as JSON, or as Python prints it."""
    if not text.lstrip().startswith(("{", "[")):
        return None
    parsed = parse_json(text)
    if parsed is not None or len(text) > _LONGEST_REPR:
        return parsed
    try:
        return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None
