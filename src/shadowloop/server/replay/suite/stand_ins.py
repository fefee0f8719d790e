"""Stand-ins: made-up values that take the place of personal ones in a suite.

A stand-in has its value's shape, and depends only on the value and a key. A suite that is refreshed
later therefore gets the same stand-ins, so these algorithms must not change.
"""

import hmac
import re
from collections.abc import Callable, Container, Iterable, Iterator
from datetime import date
from functools import cache
from itertools import count

from shadowloop.rules.masking.patterns import digits_of, is_card
from shadowloop.rules.masking.people import (
    LOCAL_DIGITS,
    MONTHS,
    STREET_WORDS,
    UNIT,
    WORD,
    dates_in,
    folded,
)

_CONSONANTS, _VOWELS, _LETTERS = "bdfghjklmnprstvz", "aeiou", "abcdefghijklmnopqrstuvwxyz"
_DIGITS = re.compile(r"\d{1,20}")


class StandIns:
    """Makes the stand-in for each kind of personal value, from a secret key."""

    def __init__(self, key: str) -> None:
        self._key = key.encode(errors="replace")
        self.digits = cache(self._digits)

    def digest(self, kind: str, value: str) -> bytes:
        """Return the keyed hash of a value."""
        return hmac.digest(self._key, f"{kind}:{value}".encode(errors="replace"), "sha256")

    def word(self, word: str) -> str:
        """Return one of eight million made-up names, capitalised as the word is."""
        alphabets = (_CONSONANTS, _VOWELS) * 3 + (_CONSONANTS,)
        picks = zip(alphabets, self.digest("word", folded(word)), strict=False)
        made = "".join(alphabet[byte % len(alphabet)] for alphabet, byte in picks)
        if word.islower():
            return made
        return made.upper() if word.isupper() and len(word) > 1 else made.capitalize()

    def name(self, name: str) -> str:
        """Replace each word of a name, but keep its initials."""
        return WORD.sub(lambda found: self.word(found[0]) if found[0][1:] else found[0], name)

    def email(self, address: str) -> str:
        """Return an address under `.example`, to which no mail can be delivered."""
        local, _, domain = address.lower().rpartition("@")
        local = WORD.sub(lambda found: self.word(found[0]), self._numbers(local))
        return f"{local}@{self.word(domain)}.example"

    def street(self, text: str) -> str:
        """Replace an address word by word, so that a part of it still matches the whole."""

        def part(found: re.Match[str]) -> str:
            if found["unit"]:
                return found[0].removesuffix(found["unit"]) + self._unit(found["unit"])
            if found[0].isdecimal():
                return self.digits(found[0])
            return found[0] if folded(found[0]) in STREET_WORDS else self.name(found[0])

        return re.sub(rf"{UNIT.pattern}|{_DIGITS.pattern}|{WORD.pattern}", part, text)

    def phone(self, number: str) -> str:
        """Replace a phone number's local digits, and keep its prefix and punctuation."""
        digits = digits_of(number)
        return _written_as(number, digits[:-LOCAL_DIGITS] + self.digits(digits[-LOCAL_DIGITS:]))

    def card(self, number: str) -> str:
        """Return a valid card number that ends in the stand-in for the last four digits."""
        digits = digits_of(number)
        start, end = digits[:4] + self.digits(digits[4:-4])[:-1], self.digits(digits[-4:])
        valid = (whole for check in "0123456789" if is_card(whole := start + check + end))
        return _written_as(number, next(valid))

    def birth_date(self, born: date) -> date:
        """Return another day of the same year.

        If day and month could be swapped, they still can be.
        """
        days = range(1, 13) if born.day <= 12 else range(13, 29)
        picks = self.digest("born", born.isoformat())
        month = (born.month + picks[0] % 11) % 12 + 1
        return date(born.year, month, days[picks[1] % len(days)])

    def code(self, text: str) -> str:
        """Replace each digit with a digit, and each letter with a letter."""
        whole = folded("".join(filter(str.isalnum, text)))
        positions = count()

        def letter(found: re.Match[str]) -> str:
            made = _LETTERS[self.digest("letter", f"{next(positions)}:{whole}")[0] % len(_LETTERS)]
            return made.upper() if found[0].isupper() else made

        return re.sub(r"[^\W\d_]", letter, self._numbers(text))

    def _numbers(self, text: str) -> str:
        return _DIGITS.sub(lambda found: self.digits(found[0]), text)

    def _unit(self, unit: str) -> str:
        """Replace a flat's number. It gains a letter, or it would often be another customer's."""
        return _CONSONANTS[self.digest("unit", unit.lower())[0] % 16].upper() + self.code(unit)

    def _digits(self, digits: str) -> str:
        """Return the next number in a secret order of all numbers of this length.

        No two numbers therefore share a stand-in. It starts with a zero only if the original does,
        so that a number in JSON stays valid.
        """
        rounds = [
            (round_number, index) for round_number in range(3) for index in range(len(digits))
        ]
        rank = int(self._shuffled(digits, rounds, 1))
        while True:
            rank = (rank + 1) % 10 ** len(digits)
            made = self._shuffled(str(rank).zfill(len(digits)), reversed(rounds), -1)
            if (made[0] == "0") == (int(digits[0]) == 0):
                return made

    def _shuffled(self, digits: str, rounds: Iterable[tuple[int, int]], sign: int) -> str:
        """Permute the digits.

        Each round shifts one by a hash of the others, so `sign` -1 undoes it.
        """
        values = [int(digit) for digit in digits]
        for round_number, index in rounds:
            others = f"{round_number}{values[:index]}{values[index + 1 :]}"
            values[index] = (values[index] + sign * self.digest("digit", others)[0]) % 10
        return "".join(map(str, values))


def changed_dates(
    text: str, days: Container[date], change: Callable[[date], date]
) -> Iterator[tuple[int, int, str]]:
    """Yield the start and end of each of these dates, and its change in the same spelling."""
    for found, day in dates_in(text):
        if day in days:
            yield found.start(), found.end(), _spelt_as(found, change(day))


def _written_as(number: str, digits: str) -> str:
    rest = iter(digits)
    return "".join(next(rest) if character.isdecimal() else character for character in number)


def _spelt_as(found: re.Match[str], day: date) -> str:
    is_numeric = found["m"].isdecimal()
    width = min(len(found["m"]), len(found["d"])) if is_numeric else 1
    name = MONTHS[day.month - 1][: 3 if len(found["m"]) == 3 and found["m"] != "May" else None]
    ending = {1: "st", 2: "nd", 3: "rd", 21: "st", 22: "nd", 23: "rd"}.get(day.day, "th")
    parts = {
        "m": str(day.month).zfill(width) if is_numeric else name,
        "d": str(day.day).zfill(width) if found["d"].isdecimal() else f"{day.day}{ending}",
    }
    text = found[0]
    for group in sorted(parts, key=found.start, reverse=True):
        start, end = (position - found.start() for position in found.span(group))
        text = text[:start] + parts[group] + text[end:]
    return text
