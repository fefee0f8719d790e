"""Discovery of personal values, by the fields that hold them and the words around them."""

import ast
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from itertools import pairwise

from shadowloop.formats.values import parse_json
from shadowloop.records.privacy import contains_mask
from shadowloop.rules.masking import people
from shadowloop.rules.masking.patterns import EMAIL, PHONE
from shadowloop.rules.masking.people import (
    DIGIT,
    WORD,
    PersonalKind,
    field_words,
    folded,
    kind_of_field,
)

_MAX_VALUE_CHARS, _MAX_REPR_CHARS, _MAX_DEPTH = 200, 100_000, 40
# This matches `key: value`, `key="value"` and `<key>value`, in text that is not JSON or was
# truncated.
_LABELLED = re.compile(
    r"(?<!\w)([A-Za-z]\w{0,40}(?: [A-Za-z]\w{0,15}){0,2})[\\\"'*]{0,3} ?[:=>][ *\\]{0,4}"
    r"""(?=["']([^"'\\\n]{1,200})|([^\s"'{\[<][^\n,;|<&)}]{0,200}))"""
)
_ACCOUNT = re.compile(r"([^\W\d_]{2,30})[_.]([^\W\d_]{2,30})[_.]?\d*")


@dataclass
class PersonalValues:
    """The personal values that were found in some cases. All text is `folded`."""

    names: set[str] = field(default_factory=set)
    """Single words of people's names."""
    full_names: set[tuple[str, str]] = field(default_factory=set)
    """Pairs of words that were found together in a name."""
    streets: set[str] = field(default_factory=set)
    codes: set[str] = field(default_factory=set)
    """Post codes, account numbers and other values that are replaced character by character."""
    phones: set[str] = field(default_factory=set)
    """The local digits of phone numbers."""
    birth_dates: set[date] = field(default_factory=set)

    @cached_property
    def first_tokens(self) -> set[str]:
        """The first token of each street and code.

        It is cached, so read it only once discovery is over.
        """
        return {people.TOKEN.findall(value)[0] for value in (*self.streets, *self.codes)}


def pooled(found: Iterable[PersonalValues]) -> PersonalValues:
    """Return the values that are personal in every case: no short numbers or common words."""
    known = PersonalValues()
    for values in found:
        known.names |= values.names - people.AMBIGUOUS_NAMES
        known.full_names |= values.full_names
        known.streets |= {street for street in values.streets if street[0].isdecimal()}
        known.codes |= {code for code in values.codes if len(code) >= 5 and DIGIT.search(code)}
        known.phones |= values.phones
        known.birth_dates |= values.birth_dates
    return known


class PersonalValueFinder:
    """Collects personal values in `found`."""

    def __init__(self, personal_fields: frozenset[str]) -> None:
        self.found = PersonalValues()
        self._personal_fields = personal_fields
        self._searched: set[str] = set()

    def search_answer(self, question: str, answer: str) -> None:
        """Search a user's message, in which the question may have asked for a name or a PIN."""
        self.search_text(answer)
        name = people.NAME.fullmatch(answer.strip(" .!"))
        if name and people.ASKS_FOR_NAME.search(question):
            self._add("name", name[0])
        if people.SECRET_NUMBER.search(f"{question}\n{answer}"):
            self.found.codes.update(people.LONG_NUMBER.findall(answer))

    def search_value(self, value: object, key: str = "", owner: str = "", depth: int = 0) -> None:
        """Search a value of any type. `owner` is the field or the tool that it belongs to."""
        if depth > _MAX_DEPTH or isinstance(value, bool):
            return
        if isinstance(value, dict):
            self._search_record(value, key or owner, depth)
        elif isinstance(value, (list, tuple)):
            for item in value:
                self.search_value(item, key, owner, depth + 1)
        elif isinstance(value, (str, int)):
            text = str(value)
            if (inner := _parse_structure(text)) is not None:
                self.search_value(inner, key, owner, depth + 1)
                return
            if kind := kind_of_field(key, self._personal_fields):
                self._add(kind, text)
            elif _is_person(key) and people.FULL_NAME.fullmatch(text):
                self._add("name", text)
            self.search_text(text)

    def _search_record(self, record: dict[object, object], owner: str, depth: int) -> None:
        table = {str(key): value for key, value in record.items()}
        kinds = {key: kind_of_field(key, self._personal_fields) for key in table}
        is_person = _is_about_a_person(owner, kinds.values(), table)
        is_name = (
            field_words(owner) == "name" or kind_of_field(owner, self._personal_fields) == "name"
        )
        for key, value in table.items():
            words = field_words(key)
            is_name_field = (is_person and words in ("name", "display name")) or (
                is_name and words in ("first", "last", "middle", "given", "family")
            )
            if is_name_field and isinstance(value, str):
                self._add("name", value)
            self.search_value(value, "full_name" if is_name_field else key, "", depth + 1)
        parts = [value for key, value in table.items() if kinds[key] == "name"]
        if len(parts) > 1 and all(isinstance(part, str) for part in parts):
            self._add("name", " ".join(map(str, parts)))

    def search_text(self, text: str) -> None:
        """Search prose, or a structure that cannot be parsed."""
        if len(text) < 5 or text in self._searched:
            return
        self._searched.add(text)
        for kind, pattern in people.IN_PROSE:
            for found in pattern.finditer(text):
                self._add(kind, found[1])
        for found in people.STREET.finditer(text):
            self._add("street", found[0])
        for found in PHONE.finditer(text):
            self._add("phone", found[0])
        for found in EMAIL.finditer(text) if "@" in text else ():
            if words := _ACCOUNT.fullmatch(folded(found[0].partition("@")[0])):
                self._add_full_name([words[1], words[2]])
        for found in _LABELLED.finditer(text):
            self._add_labelled(found[1], found[2], found[3])

    def _add_labelled(self, label: str, quoted: str | None, bare: str) -> None:
        """Add the value after a label.

        Without quotes its end is uncertain, so it must have the right shape.
        """
        kind = kind_of_field(label, self._personal_fields)
        value = quoted or bare.strip(" .*")
        if kind is None and (field_words(label) == "name" or _is_person(label)):
            is_listed = field_words(label) != "name" or not quoted
            if is_listed and people.FULL_NAME.fullmatch(value):
                self._add("name", value)
        elif kind == "name" and not quoted:
            if name := people.NAME.match(value):
                self._add(kind, name[0])
        elif kind and (
            quoted or DIGIT.search(value[:20]) or field_words(label) in self._personal_fields
        ):
            is_one_word = kind in ("code", "account") and not quoted
            self._add(kind, value.partition(" ")[0] if is_one_word else value)

    def _add(self, kind: PersonalKind, value: str) -> None:
        if len(value) > _MAX_VALUE_CHARS or contains_mask(value) or "@" in value:
            return
        value, found = _trimmed(folded(value)), self.found
        if kind == "name" and not DIGIT.search(value):
            words = WORD.findall(value)
            found.names.update(word for word in words if _may_be_a_name(word))
            self._add_full_name(words)
        elif kind in ("name", "account"):
            account = _ACCOUNT.fullmatch(value)
            if account and all(map(_may_be_a_name, account.groups())):
                self._add("name", " ".join(account.groups()))
        elif kind == "street":
            self._add_street(value)
        elif kind == "phone" and len(local := people.local_digits(value)) == people.LOCAL_DIGITS:
            found.phones.add(local)
        elif kind == "born" and (first := next(people.dates_in(value), None)):
            found.birth_dates.add(first[1])
        elif kind == "code" and len(value) >= 3 and value not in people.NON_NAMES:
            found.codes.add(value)

    def _add_full_name(self, words: list[str]) -> None:
        self.found.full_names.update(pairwise(filter(_may_be_a_name, words)))

    def _add_street(self, address: str) -> None:
        """Add an address's first line, with and without its number, and its post code."""
        line, *rest = (part.strip() for part in re.split(r"[,\n]", address))
        self.found.codes.update(re.findall(r"\b\d{5}\b", " ".join(rest)))
        line = _trimmed(people.UNIT.sub("", line))
        name_words = [word for word in WORD.findall(line) if word not in people.STREET_WORDS]
        if " " in line and (DIGIT.search(line) or len(name_words) < len(WORD.findall(line))):
            self.found.streets.add(line)
            name = re.sub(r"^\d+\w? | \d+\w?$", "", line)
            if name_words and (" " in name or len(name) > 7):
                self.found.streets.add(name)


def _trimmed(text: str) -> str:
    return re.sub(r"^[\W_]+|[\W_]+$", "", text)


def _may_be_a_name(word: str) -> bool:
    return word not in people.NON_NAMES and (len(word) > 1 or not word.isascii())


def _is_person(field: str) -> bool:
    return field_words(field).rpartition(" ")[2].removesuffix("s") in people.PEOPLE


def _is_about_a_person(
    owner: str, kinds: Collection[PersonalKind | None], keys: Iterable[str]
) -> bool:
    """Return whether a record's `name` is a person's, and not a product's or a plan's."""
    subject = re.sub(r" (?:details|info|profile|record|by .*)$", "", field_words(owner))
    has_email = any(field_words(key) in ("email", "e mail", "email address") for key in keys)
    return _is_person(subject) or has_email or "born" in kinds or "phone" in kinds


def _parse_structure(text: str) -> object:
    """Return the value of a text that is JSON or a Python literal, or None."""
    if not text.lstrip().startswith(("{", "[")):
        return None
    parsed = parse_json(text)
    if parsed is not None or len(text) > _MAX_REPR_CHARS:
        return parsed
    try:
        return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None
