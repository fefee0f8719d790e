"""A personal value's stand-in has its shape, and depends on the value and a key alone."""

import hmac
import re
import unicodedata
from collections.abc import Iterable
from datetime import date
from functools import cache
from itertools import count

from shadowloop.rules.masking.patterns import is_card
from shadowloop.server.replay.suite.shapes import STREET_WORDS, UNIT, WORD

_CONSONANTS, _VOWELS, _LETTERS = "bdfghjklmnprstvz", "aeiou", "abcdefghijklmnopqrstuvwxyz"
_DIGITS = re.compile(r"\d{1,20}")
LOCAL_DIGITS = 7  # of a phone number: those that are the same however it is dialled


def folded(word: str) -> str:
    """The same for every way to capitalise a word, with its accents or without."""
    if word.isascii():
        return word.lower()
    plain = unicodedata.normalize("NFKD", word.casefold())
    return "".join(each for each in plain if not unicodedata.combining(each))


def digits_of(text: str) -> str:
    return "".join(filter(str.isdecimal, text))


class StandIns:
    def __init__(self, key: str) -> None:
        self._key = key.encode(errors="replace")
        self.digits = cache(self._digits)

    def digest(self, kind: str, value: str) -> bytes:
        return hmac.digest(self._key, f"{kind}:{value}".encode(errors="replace"), "sha256")

    def word(self, word: str) -> str:
        """One of eight million made-up names, capitalised as the word is."""
        alphabets = (_CONSONANTS, _VOWELS) * 3 + (_CONSONANTS,)
        picks = zip(alphabets, self.digest("word", folded(word)), strict=False)
        made = "".join(alphabet[byte % len(alphabet)] for alphabet, byte in picks)
        if word.islower():
            return made
        return made.upper() if word.isupper() and len(word) > 1 else made.capitalize()

    def name(self, name: str) -> str:
        return WORD.sub(lambda found: self.word(found[0]) if found[0][1:] else found[0], name)

    def email(self, address: str) -> str:
        """Under `.example`, to which no mail can be delivered."""
        local, _, domain = address.lower().rpartition("@")
        local = WORD.sub(lambda found: self.word(found[0]), self._numbers(local))
        return f"{local}@{self.word(domain)}.example"

    def street(self, text: str) -> str:
        """Word by word, so that a part of an address still matches the whole."""

        def part(found: re.Match[str]) -> str:
            if found["unit"]:
                return found[0].removesuffix(found["unit"]) + self._unit(found["unit"])
            if found[0].isdecimal():
                return self.digits(found[0])
            return found[0] if folded(found[0]) in STREET_WORDS else self.name(found[0])

        return re.sub(rf"{UNIT.pattern}|{_DIGITS.pattern}|{WORD.pattern}", part, text)

    def phone(self, number: str) -> str:
        digits = digits_of(number)
        return _written_as(number, digits[:-LOCAL_DIGITS] + self.digits(digits[-LOCAL_DIGITS:]))

    def card(self, number: str) -> str:
        """It is valid, and ends in the stand-in for its last four digits."""
        digits = digits_of(number)
        start, end = digits[:4] + self.digits(digits[4:-4])[:-1], self.digits(digits[-4:])
        valid = (whole for check in "0123456789" if is_card(whole := start + check + end))
        return _written_as(number, next(valid))

    def birth_date(self, born: date) -> date:
        """Another day of that year. Where day and month could be swapped, they still can be."""
        days = range(1, 13) if born.day <= 12 else range(13, 29)
        picks = self.digest("born", born.isoformat())
        month = (born.month + picks[0] % 11) % 12 + 1
        return date(born.year, month, days[picks[1] % len(days)])

    def code(self, text: str) -> str:
        """A digit for each digit and a letter for each letter."""
        whole = folded("".join(filter(str.isalnum, text)))
        places = count()

        def letter(found: re.Match[str]) -> str:
            made = _LETTERS[self.digest("letter", f"{next(places)}:{whole}")[0] % len(_LETTERS)]
            return made.upper() if found[0].isupper() else made

        return re.sub(r"[^\W\d_]", letter, self._numbers(text))

    def _numbers(self, text: str) -> str:
        return _DIGITS.sub(lambda found: self.digits(found[0]), text)

    def _unit(self, unit: str) -> str:
        """With a letter before it, or it would often be another customer's."""
        return _CONSONANTS[self.digest("unit", unit.lower())[0] % 16].upper() + self.code(unit)

    def _digits(self, digits: str) -> str:
        """The next in a secret order of all numbers this long, so no two share a stand-in.

        It starts with a zero only if they do, so a number in JSON stays one.
        """
        rounds = [(turn, place) for turn in range(3) for place in range(len(digits))]
        rank = int(self._shuffled(digits, rounds, 1))
        while True:
            rank = (rank + 1) % 10 ** len(digits)
            made = self._shuffled(str(rank).zfill(len(digits)), reversed(rounds), -1)
            if (made[0] == "0") == (int(digits[0]) == 0):
                return made

    def _shuffled(self, digits: str, rounds: Iterable[tuple[int, int]], sign: int) -> str:
        """Each round moves one digit by a hash of the others, and so can be undone."""
        values = [int(digit) for digit in digits]
        for turn, place in rounds:
            others = f"{turn}{values[:place]}{values[place + 1 :]}"
            values[place] = (values[place] + sign * self.digest("digit", others)[0]) % 10
        return "".join(map(str, values))


def _written_as(number: str, digits: str) -> str:
    rest = iter(digits)
    return "".join(next(rest) if each.isdecimal() else each for each in number)
