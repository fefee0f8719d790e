"""Put stand-ins in the place of a case's personal values, wherever in it they stand."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import pairwise
from typing import Any

from shadowloop.formats.values import parse_json
from shadowloop.records.privacy import MASK
from shadowloop.rules.masking.masker import OF_NO_PERSON, Masker
from shadowloop.rules.masking.patterns import EMAIL, PHONE, card_shaped
from shadowloop.server.facts.suites import SuiteCase
from shadowloop.server.replay.suite import shapes
from shadowloop.server.replay.suite.dates import changed_dates
from shadowloop.server.replay.suite.discovery import PersonalValues
from shadowloop.server.replay.suite.shapes import WORD, kind_of_field
from shadowloop.server.replay.suite.stand_ins import LOCAL_DIGITS, StandIns, digits_of, folded

_Change = tuple[int, int, str]

_STRING = r'"(?:[^"\\]++|\\.)*+"'
_JSON_VALUE = re.compile(rf"(?:({_STRING})(\s*:\s*))?({_STRING}|-?\d[\d.eE+-]*+)|{_STRING}")
_ESCAPE = re.compile(r"(\\[nrt])")
_NUMBER = re.compile(r"(?<![\d.])\d(?:[ .()-]{0,2}\d){6,}+")
_LINK = re.compile(r"(?: (?:the|of|and|[A-Z]\.) |[\W_])?")  # between two names
_CAMEL_PART = re.compile(r"[A-Z][a-z]+|[a-z]+")
_WITHOUT_SPACES = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff\uac00-\ud7af]")
_MAX_TOKENS = 12  # in a value that is looked for in text
# A case's own structure, and what a schema needs to stay valid.
_KEPT = ("id", "split", "note", "run_id", "tool", "effect", "result_type", "other_effects", "order")
_KEPT_IN_SCHEMAS = ("name", "type", "required", "format", "pattern", "$ref")
_USERS_OWN = ("arguments", "context", "labels")


class Anonymiser:
    """For one case. `own` was found in it, and `known` in all the cases drawn with it."""

    def __init__(
        self,
        own: PersonalValues,
        known: PersonalValues,
        stand_ins: StandIns,
        masker: Masker,
        named: frozenset[str],
    ) -> None:
        self._own, self._known = own, known
        self._stand_ins, self._masker, self._named = stand_ins, masker, named
        self._names = set(own.names)
        self._unspaced = sorted(filter(_WITHOUT_SPACES.match, own.names), key=len, reverse=True)
        self._plain = cache(self._replaced)

    def case(self, case: SuiteCase) -> SuiteCase:
        table = case.model_dump(exclude_defaults=True)
        words = WORD.findall(_ESCAPE.sub(" ", case.model_dump_json()))
        for pair in self._known.full_names.intersection(pairwise(map(folded, words))):
            self._names.update(pair)
        self._names |= self._known.names & _only_spoken_of(case, words)
        return SuiteCase.model_validate(self._part(table, ""))

    def _part(self, part: Any, key: str) -> Any:
        if key in _KEPT:
            return part
        if key in _USERS_OWN:
            return self._value(part, "")
        if key == "tools":
            return self._schema(part, "")
        if isinstance(part, dict):
            return {name: self._part(each, name) for name, each in part.items()}
        if isinstance(part, (list, tuple)):
            return [self._part(each, key) for each in part]
        return self._text(self._masker.text(part), "") if isinstance(part, str) else part

    def _schema(self, part: Any, key: str) -> Any:
        if isinstance(part, dict):
            return {name: self._schema(each, name) for name, each in part.items()}
        if isinstance(part, (list, tuple)):
            return [self._schema(each, key) for each in part]
        is_text = isinstance(part, str) and key not in _KEPT_IN_SCHEMAS
        return self._plain(self._masker.text(part)) if is_text else part

    def _value(self, value: Any, field: str) -> Any:
        if isinstance(value, str):
            return self._text(self._masker.text(value), field)
        return json.loads(self._json(self._masker.text(json.dumps(value, ensure_ascii=False))))

    def _text(self, text: str, field: str) -> str:
        if text.lstrip().startswith(("{", "[", '"')) and parse_json(text) is not None:
            return self._json(text)
        kind = kind_of_field(field, self._named)
        if kind == "name" and not digits_of(text) and "@" not in text and not MASK.search(text):
            return WORD.sub(lambda found: self._if_a_name(found[0]), text)
        changed = self._plain(text)
        is_missed = changed == text and not MASK.search(text)
        if is_missed and kind == "code" and folded(text) not in shapes.NO_NAMES:
            return self._stand_ins.code(text)
        return self._stand_ins.street(text) if is_missed and kind == "street" else changed

    def _if_a_name(self, word: str) -> str:
        return self._stand_ins.word(word) if folded(word) in self._names else word

    def _json(self, text: str) -> str:
        """Token by token, so that its spacing and its numbers stay as they were written."""

        def token(raw: str, field: str) -> str:
            if raw.startswith('"'):
                value = json.loads(raw)
                changed = self._text(value, field)
                return raw if changed == value else json.dumps(changed, ensure_ascii=raw.isascii())
            may_be_personal = len(raw) >= 5 or kind_of_field(field, self._named)
            changed = self._text(raw, field) if raw.isdecimal() and may_be_personal else raw
            return changed if changed[0] != "0" or changed == raw else f"1{changed[1:]}"

        def member(found: re.Match[str]) -> str:
            key, colon, value = found.groups()
            if key is None:
                return token(found[0], "")
            return token(key, "") + colon + token(value, json.loads(key))

        return _JSON_VALUE.sub(member, text)

    def _replaced(self, text: str) -> str:
        """Of two changes that overlap, the one that starts first is made, and then the surer."""
        if "\\" in text and len(parts := _ESCAPE.split(text)) > 1:
            return "".join(part if _ESCAPE.match(part) else self._plain(part) for part in parts)
        changes = [*self._by_shape(text), *self._by_value(text), *self._by_name(text)]
        pieces, done = [], 0
        for start, end, stand_in in sorted(changes, key=lambda change: change[0]):
            if start >= done:
                pieces += [text[done:start], stand_in]
                done = end
        return "".join(pieces) + text[done:]

    def _by_shape(self, text: str) -> Iterator[_Change]:
        made = self._stand_ins
        if "masked" in text:
            yield from _each(MASK.finditer(text), str)
        if "@" in text:
            emails = EMAIL.finditer(text)
            yield from _each((e for e in emails if not OF_NO_PERSON.match(e[0])), made.email)
        if not digits_of(text):
            return
        yield from _each(card_shaped(text), made.card)
        yield from changed_dates(text, self._known.birth_dates, made.birth_date)
        numbers = (*PHONE.finditer(text), *_NUMBER.finditer(text))
        phones = (n for n in numbers if digits_of(n[0])[-LOCAL_DIGITS:] in self._known.phones)
        yield from _each((n for n in phones if not OF_NO_PERSON.search(n[0])), made.phone)
        yield from _each(shapes.UNIT.finditer(text), made.street)

    def _by_value(self, text: str) -> Iterator[_Change]:
        """Runs of whole tokens, the longest first, so that 19122 is not found in 4191220."""
        own, known = self._own, self._known
        tokens = list(shapes.TOKEN.finditer(text))
        for place, first in enumerate(tokens):
            if folded(first[0]) not in own.openings and folded(first[0]) not in known.openings:
                continue
            for last in reversed(tokens[place : place + _MAX_TOKENS]):
                start, end = first.start(), last.end()
                value = folded(text[start:end])
                if value in own.streets or value in known.streets:
                    yield start, end, self._stand_ins.street(text[start:end])
                elif (value in own.codes or value in known.codes) and not _is_part(
                    text, start, end
                ):
                    yield start, end, self._stand_ins.code(text[start:end])

    def _by_name(self, text: str) -> Iterator[_Change]:
        for name in self._unspaced:
            yield from _each(re.finditer(re.escape(name), text), self._stand_ins.word)
        words = [(each.start(), each[0]) for each in WORD.finditer(text)]
        found = [part for start, word in words for part in self._names_in(start, word)]
        ends, starts = {start + len(word) for start, word in found}, {start for start, _ in found}
        for start, word in found:
            end = start + len(word)
            link = _LINK.match(text, end)
            is_beside_another = {start - 1, start} & ends or (link and link.end() in starts)
            if is_beside_another or _stands_as_a_name(text, start, end):
                yield start, end, self._stand_ins.word(word)

    def _names_in(self, start: int, word: str) -> list[tuple[int, str]]:
        """The word, or its parts where it is names run together, as in a login or a file name."""
        lower, names = folded(word), self._names
        if lower in names:
            return [(start, word)]
        for cut in range(2, len(word) - 1) if len(word) <= 40 else ():
            if lower[:cut] in names and lower[cut:] in names:
                return [(start, word[:cut]), (start + cut, word[cut:])]
        parts = () if word[1:].islower() else _CAMEL_PART.finditer(word)
        return [(start + part.start(), part[0]) for part in parts if part[0].lower() in names]


def _each(found: Iterable[re.Match[str]], stand_in: Callable[[str], str]) -> Iterator[_Change]:
    return ((each.start(), each.end(), stand_in(each[0])) for each in found)


def _only_spoken_of(case: SuiteCase, words: Iterable[str]) -> set[str]:
    """The user's capitalised words that no tool or instruction knows, as it would a town."""
    said = {word for turn in case.turns for word in WORD.findall(turn.user) if word.istitle()}
    calls = (f"{call.arguments_text} {call.result}" for call in (*case.calls, *case.other_reads))
    known = " ".join([case.instructions or "", json.dumps(case.tools), *calls])
    common = (word for word in words if word.islower())
    return set(map(folded, said)) - set(map(folded, (*WORD.findall(known), *common)))


def _is_part(text: str, start: int, end: int) -> bool:
    """Whether a number is part of an amount, or a short one part of a date."""
    before, after = text[max(start - 2, 0) : start], text[end : end + 2]
    marks = "[./-]" if end - start < 5 else r"\."
    return bool(re.search(rf"(?:[$€£]|\d{marks})$", before) or re.match(rf"{marks}\d", after))


def _stands_as_a_name(text: str, start: int, end: int) -> bool:
    """Not "MIA", an airport, nor "May 5", nor "Will you"."""
    word = text[start:end]
    if word.isupper() and len(word) <= 3:
        return False
    if folded(word) not in shapes.ALSO_WORDS:
        return True
    before, after = text[max(start - 3, 0) : start], text[end : end + 3]
    opens_sentence = re.search(r"(?:^|[.!?] |\n)$", before) and re.match(r" [a-zI]", after)
    is_date = re.match(r" \d", after) or re.search(r"\d $", before)
    return word.istitle() and not opens_sentence and not is_date
