"""Parsers for settings that users type: regular expressions, switches and durations."""

import re
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import lru_cache
from typing import Any

_ADVICE = (
    (r"\(\?<?[=!]", "patterns are RE2's, which has no look-ahead or look-behind"),
    (r"\\[1-9]|\(\?P=", "patterns are RE2's, which has no back-references"),
    (r"\\Z", r"write \z for the end of the text"),
    (r"\\u", r"write a character as it is, or as in \x{20ac}"),
)
_ASCII_WORDS = re.compile(r"(?<!\\)\\[bBwW]")
_OTHER_LETTER = re.compile(r"[^\W\x00-\x7f]")

_ON = frozenset({"true", "1", "yes", "on"})
_OFF = frozenset({"false", "0", "no", "off"})

_UNITS = ("seconds", "minutes", "hours", "days", "weeks")
_SHORT_UNITS = {"secs": "seconds", "mins": "minutes", "hr": "hours", "hrs": "hours"}


class Pattern:
    """A user's regular expression, which RE2 matches in linear time. Get one from `compiled`."""

    def __init__(self, expression: Any) -> None:
        self._expression = expression

    def is_in(self, text: str) -> bool:
        return self._expression.search(text.encode(errors="replace")) is not None

    def matches_whole(self, text: str) -> bool:
        return self._expression.fullmatch(text.encode(errors="replace")) is not None

    def matches(self, text: str) -> Iterator[re.Match[str]]:
        """Yield the matches. A lone surrogate, which RE2 refuses, is read as a question mark."""
        yield from self._expression.finditer(text.encode(errors="replace").decode())

    def sub(self, replace: Callable[[re.Match[str]], str], text: str, /) -> str:
        pieces, position = [], 0
        for match in self.matches(text):
            pieces += [text[position : match.start()], replace(match)]
            position = match.end()
        return "".join(pieces) + text[position:]


@lru_cache(maxsize=256)
def compiled(source: str, *, any_case: bool = False) -> Pattern:
    """Return the compiled pattern. Raises `ValueError`, with advice, if RE2 does not support it."""
    import re2  # Imported here, so that the SDK stays quick to import.

    options = re2.Options()
    options.case_sensitive = not any_case
    options.log_errors = False
    try:
        return Pattern(re2.compile(source, options))
    except re2.error as error:
        cause = error.args[0].decode(errors="replace")
        advice = [advice for syntax, advice in _ADVICE if re.search(syntax, cause)]
        raise ValueError("; ".join([f"not a valid regular expression: {cause}", *advice])) from None


def check_pattern(source: str) -> str:
    """Return a pattern from the user's settings, or raise `ValueError` if it cannot work."""
    compiled(source)
    if _ASCII_WORDS.search(source) and _OTHER_LETTER.search(source):
        raise ValueError(
            r"\b and \w know only ASCII letters, and this pattern has others; "
            r"write \pL for a letter, and (?:^|\PL) or (?:\PL|$) for the edge of a word"
        )
    return source


def check_selective(source: str) -> str:
    """Do as `check_pattern` does, and also refuse a pattern that is found in every text."""
    if compiled(check_pattern(source)).is_in(""):
        raise ValueError("the pattern matches empty text")
    return source


def read_switch(value: object) -> bool | None:
    """Return whether `value` means on or off, or None if it is not understood.

    The caller chooses the safe meaning of None.
    """
    word = str(value).strip().lower()
    return True if word in _ON else False if word in _OFF else None


def read_duration(text: str) -> timedelta | None:
    """Return the duration for text such as `90m`, `24h` or `7 days`, and None for other text."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([a-z]+)", text.strip().lower())
    if match is None:
        return None
    typed = _SHORT_UNITS.get(match[2], match[2])
    unit = next((unit for unit in _UNITS if unit.startswith(typed)), None)
    try:
        return timedelta(**{unit: float(match[1])}) if unit else None
    except OverflowError:
        return None
