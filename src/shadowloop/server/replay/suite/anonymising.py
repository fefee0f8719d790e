"""Replacement of a case's personal values with stand-ins, wherever they appear in it."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import pairwise
from typing import Any

from shadowloop.formats.values import parse_json
from shadowloop.records.privacy import MASK
from shadowloop.rules.masking import people
from shadowloop.rules.masking.discovery import PersonalValueFinder, PersonalValues
from shadowloop.rules.masking.masker import Masker
from shadowloop.rules.masking.patterns import BUSINESS_CONTACT, EMAIL, PHONE, card_shaped, splice
from shadowloop.rules.masking.people import DIGIT, WORD, folded, kind_of_field, local_digits
from shadowloop.server.facts.suites import SuiteCase
from shadowloop.server.replay.suite.stand_ins import StandIns, changed_dates

_Change = tuple[int, int, str]

_STRING = r'"(?:[^"\\]++|\\.)*+"'
_JSON_VALUE = re.compile(rf"(?:({_STRING})(\s*:\s*))?({_STRING}|-?\d[\d.eE+-]*+)|{_STRING}")
_ESCAPE = re.compile(r"(\\[nrt])")
# This may stand between two words of one name.
_LINK = re.compile(r"(?: (?:the|of|and|[A-Z]\.) |[\W_])?")
_CAMEL_PART = re.compile(r"[A-Z][a-z]+|[a-z]+")
_WITHOUT_SPACES = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff\uac00-\ud7af]")
# A value that is searched for in text has at most this many tokens.
_MAX_TOKENS = 12
# These keys are the case's own structure, or are needed for a schema to stay valid.
_KEPT_KEYS = (
    "id",
    "split",
    "note",
    "run_id",
    "tool",
    "effect",
    "result_type",
    "other_effects",
    "order",
)
_KEPT_SCHEMA_KEYS = ("name", "type", "required", "format", "pattern", "$ref")
_FREE_FORM_KEYS = ("arguments", "context", "labels")


def discover(trials: Iterable[SuiteCase], personal_fields: frozenset[str]) -> PersonalValues:
    """Return the personal values in the trials of one case."""
    finder = PersonalValueFinder(personal_fields)
    for case in trials:
        finder.search_value(case.labels)
        finder.search_text(case.instructions or "")
        asked = case.greeting
        finder.search_text(asked)
        for turn in case.turns:
            finder.search_value(turn.context)
            finder.search_answer(asked, turn.user)
            for step in turn.steps:
                asked = step.says
                finder.search_text(asked)
        for call in (*case.calls, *case.other_reads):
            finder.search_value(call.arguments, owner=call.tool)
            finder.search_value(call.result, owner=call.tool)
        for write in case.criteria.writes or ():
            finder.search_value(write.arguments, owner=write.tool)
    return finder.found


class Anonymiser:
    """Replaces the personal values of one case.

    Args:
        own: The values that were found in this case.
        known: The values that were found in all the cases drawn with it.
        masker: Masks the secrets, which get no stand-ins.
        personal_fields: The further fields that the user says are personal.
    """

    def __init__(
        self,
        own: PersonalValues,
        known: PersonalValues,
        stand_ins: StandIns,
        masker: Masker,
        personal_fields: frozenset[str],
    ) -> None:
        self._own, self._known = own, known
        self._stand_ins, self._masker, self._personal_fields = stand_ins, masker, personal_fields
        self._names = set(own.names)
        self._unspaced = sorted(filter(_WITHOUT_SPACES.match, own.names), key=len, reverse=True)
        self._plain = cache(self._replace_in_plain_text)

    def case(self, case: SuiteCase) -> SuiteCase:
        """Return the case with stand-ins in place of its personal values."""
        table = case.model_dump(exclude_defaults=True)
        words = WORD.findall(_ESCAPE.sub(" ", case.model_dump_json()))
        for pair in self._known.full_names.intersection(pairwise(map(folded, words))):
            self._names.update(pair)
        self._names |= self._known.names & _words_only_from_user(case, words)
        return SuiteCase.model_validate(self._part(table, ""))

    def _part(self, part: Any, key: str) -> Any:
        if key in _KEPT_KEYS:
            return part
        if key in _FREE_FORM_KEYS:
            return self._value(part, "")
        if key == "tools":
            return self._schema(part, "")
        if isinstance(part, dict):
            return {name: self._part(inner, name) for name, inner in part.items()}
        if isinstance(part, (list, tuple)):
            return [self._part(inner, key) for inner in part]
        return self._text(self._masker.text(part), "") if isinstance(part, str) else part

    def _schema(self, part: Any, key: str) -> Any:
        if isinstance(part, dict):
            return {name: self._schema(inner, name) for name, inner in part.items()}
        if isinstance(part, (list, tuple)):
            return [self._schema(inner, key) for inner in part]
        is_text = isinstance(part, str) and key not in _KEPT_SCHEMA_KEYS
        return self._plain(self._masker.text(part)) if is_text else part

    def _value(self, value: Any, field: str) -> Any:
        if isinstance(value, str):
            return self._text(self._masker.text(value), field)
        return json.loads(self._json(self._masker.text(json.dumps(value, ensure_ascii=False))))

    def _text(self, text: str, field: str) -> str:
        if text.lstrip().startswith(("{", "[", '"')) and parse_json(text) is not None:
            return self._json(text)
        kind = kind_of_field(field, self._personal_fields)
        if kind == "name" and not DIGIT.search(text) and "@" not in text and not MASK.search(text):
            return WORD.sub(lambda found: self._replace_if_name(found[0]), text)
        changed = self._plain(text)
        is_missed = changed == text and not MASK.search(text)
        if is_missed and kind == "code" and folded(text) not in people.NON_NAMES:
            return self._stand_ins.code(text)
        return self._stand_ins.street(text) if is_missed and kind == "street" else changed

    def _replace_if_name(self, word: str) -> str:
        return self._stand_ins.word(word) if folded(word) in self._names else word

    def _json(self, text: str) -> str:
        """Anonymise JSON token by token, so that its spacing and numbers stay as written."""

        def token(raw: str, field: str) -> str:
            if raw.startswith('"'):
                value = json.loads(raw)
                changed = self._text(value, field)
                return raw if changed == value else json.dumps(changed, ensure_ascii=raw.isascii())
            may_be_personal = len(raw) >= 5 or kind_of_field(field, self._personal_fields)
            changed = self._text(raw, field) if raw.isdecimal() and may_be_personal else raw
            return changed if changed[0] != "0" or changed == raw else f"1{changed[1:]}"

        def member(found: re.Match[str]) -> str:
            key, colon, value = found.groups()
            if key is None:
                return token(found[0], "")
            return token(key, "") + colon + token(value, json.loads(key))

        return _JSON_VALUE.sub(member, text)

    def _replace_in_plain_text(self, text: str) -> str:
        """Anonymise plain text.

        Of two overlapping changes, the earlier wins, and then the more certain.
        """
        if "\\" in text and len(parts := _ESCAPE.split(text)) > 1:
            return "".join(part if _ESCAPE.match(part) else self._plain(part) for part in parts)
        changes = [
            *self._changes_by_shape(text),
            *self._changes_by_value(text),
            *self._changes_by_name(text),
        ]
        return splice(text, sorted(changes, key=lambda change: change[0]))

    def _changes_by_shape(self, text: str) -> Iterator[_Change]:
        stand_ins = self._stand_ins
        if "masked" in text:
            yield from _changes(MASK.finditer(text), str)
        if "@" in text:
            for email in EMAIL.finditer(text):
                if not BUSINESS_CONTACT.match(email[0]):
                    yield *email.span(), stand_ins.email(email[0])
        if not DIGIT.search(text):
            return
        yield from _changes(card_shaped(text), stand_ins.card)
        yield from changed_dates(text, self._known.birth_dates, stand_ins.birth_date)
        for number in (*PHONE.finditer(text), *people.DIALLED_NUMBER.finditer(text)):
            is_known = local_digits(number[0]) in self._known.phones
            if is_known and not BUSINESS_CONTACT.search(number[0]):
                yield *number.span(), stand_ins.phone(number[0])
        yield from _changes(people.UNIT.finditer(text), stand_ins.street)

    def _changes_by_value(self, text: str) -> Iterator[_Change]:
        """Yield changes of whole tokens, longest first, so 19122 is not found in 4191220."""
        own, known = self._own, self._known
        tokens = list(people.TOKEN.finditer(text))
        for index, first in enumerate(tokens):
            if (
                folded(first[0]) not in own.first_tokens
                and folded(first[0]) not in known.first_tokens
            ):
                continue
            for last in reversed(tokens[index : index + _MAX_TOKENS]):
                start, end = first.start(), last.end()
                value = folded(text[start:end])
                is_code = value in own.codes or value in known.codes
                if value in own.streets or value in known.streets:
                    yield start, end, self._stand_ins.street(text[start:end])
                elif is_code and not _is_part_of_number(text, start, end):
                    yield start, end, self._stand_ins.code(text[start:end])

    def _changes_by_name(self, text: str) -> Iterator[_Change]:
        for name in self._unspaced:
            yield from _changes(re.finditer(re.escape(name), text), self._stand_ins.word)
        words = [(match.start(), match[0]) for match in WORD.finditer(text)]
        found = [part for start, word in words for part in self._names_in(start, word)]
        ends, starts = {start + len(word) for start, word in found}, {start for start, _ in found}
        for start, word in found:
            end = start + len(word)
            link = _LINK.match(text, end)
            is_beside_another = {start - 1, start} & ends or (link and link.end() in starts)
            if is_beside_another or _is_used_as_name(text, start, end):
                yield start, end, self._stand_ins.word(word)

    def _names_in(self, start: int, word: str) -> list[tuple[int, str]]:
        """Return the word if it is a name, or its parts if it joins names, as a login may."""
        lower, names = folded(word), self._names
        if lower in names:
            return [(start, word)]
        for cut in range(2, len(word) - 1) if len(word) <= 40 else ():
            if lower[:cut] in names and lower[cut:] in names:
                return [(start, word[:cut]), (start + cut, word[cut:])]
        parts = () if word[1:].islower() else _CAMEL_PART.finditer(word)
        return [(start + part.start(), part[0]) for part in parts if part[0].lower() in names]


def _changes(found: Iterable[re.Match[str]], stand_in: Callable[[str], str]) -> Iterator[_Change]:
    return ((match.start(), match.end(), stand_in(match[0])) for match in found)


def _words_only_from_user(case: SuiteCase, words: Iterable[str]) -> set[str]:
    """Return the user's capitalised words that no tool or instruction has, as it would a town."""
    capitalised = {
        word for turn in case.turns for word in WORD.findall(turn.user) if word.istitle()
    }
    calls = (f"{call.arguments_text} {call.result}" for call in (*case.calls, *case.other_reads))
    known = " ".join([case.instructions or "", json.dumps(case.tools), *calls])
    common = (word for word in words if word.islower())
    return set(map(folded, capitalised)) - set(map(folded, (*WORD.findall(known), *common)))


def _is_part_of_number(text: str, start: int, end: int) -> bool:
    """Return whether a number is part of an amount, or a short number is part of a date."""
    before, after = text[max(start - 2, 0) : start], text[end : end + 2]
    marks = "[./-]" if end - start < 5 else r"\."
    return bool(re.search(rf"(?:[$€£]|\d{marks})$", before) or re.match(rf"{marks}\d", after))


def _is_used_as_name(text: str, start: int, end: int) -> bool:
    """Return whether a word is used as a name, unlike the airport "MIA", "May 5" or "Will you"."""
    word = text[start:end]
    if word.isupper() and len(word) <= 3:
        return False
    if folded(word) not in people.AMBIGUOUS_NAMES:
        return True
    before, after = text[max(start - 3, 0) : start], text[end : end + 3]
    opens_sentence = re.search(r"(?:^|[.!?] |\n)$", before) and re.match(r" [a-zI]", after)
    is_date = re.match(r" \d", after) or re.search(r"\d $", before)
    return word.istitle() and not opens_sentence and not is_date
