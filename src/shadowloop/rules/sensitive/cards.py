"""Find card numbers, and tell them from ids that pass the same check.

One in ten numbers passes Luhn's check, so the words before a number decide.
"""

import re
from collections.abc import Iterator

from shadowloop.rules.sensitive.names import (
    CARD_WORDS,
    ID_WORDS,
    NUMBER_WORDS,
    NUMBERED_THINGS,
    OTHER_THINGS,
    Role,
)

HINTS = (r"[2-6]\d\d\d(?:(?:[ ._+/-]{1,3}|[^\x00-\x7f]{1,3}|%20|\\+u(?:00a0|20..))?\d){9}",)

_GAP = r"(?: ?[.\u2010-\u2015-] ?|[ \xa0\u2009\u202f]{1,2}|[_+/]|%20)"
# Whole, or in the groups in which cards are printed.
_NUMBER = re.compile(
    rf"[2-6](?<!\d\d)\d{{3}}(?:\d{{9,19}}+|{_GAP}(?:\d{{4}}{_GAP}\d{{4}}{_GAP}\d{{4}}"
    rf"(?P<more>{_GAP}\d{{3}}(?!\d))?|\d{{6}}{_GAP}\d{{4,5}}))(?!\d)",
    re.ASCII,
)
_PLAIN_NUMBER = re.compile(
    r"(?<![\w+-])(?:\d{14,16}|\d{4}([ \xa0\u202f.-])(?:\d{4}\1\d{4}\1\d{4}|\d{6}\1\d{4,5}))(?!\w)",
    re.ASCII,
)
_ISSUERS = re.compile(
    r"(?=\d{16}$)(?:4|5[1-5]|2[2-7]|35|6[0245])|(?=\d{15}$)3[47]|(?=\d{14}$)3(?:0[0-5]|[68])"
)

# These are matched against the text before a number, as words in lower case.
_CONTEXT = 120
_PUNCTUATION = r"""[\s\\"'`*:=#>(\[/_.-]{0,8}"""
_LINK = rf"{_PUNCTUATION}(?:(?:is|was|are|were)\b{_PUNCTUATION})?"
_THING = rf"(?:{NUMBERED_THINGS}|{OTHER_THINGS})"
_LABEL = rf"(?:{ID_WORDS}|{_THING}(?:,?[ _-]?(?:id|{NUMBER_WORDS})| ?#))"
_AFTER_CARD_WORD = re.compile(
    rf"(?<![a-z])(?:{CARD_WORDS})(?:[ _-]?(?:id|{NUMBER_WORDS}))?{_LINK}$"
)
_AFTER_LABEL = re.compile(rf"(?<![a-z]){_LABEL}s?{_LINK}$")
_AFTER_THING = re.compile(
    rf"(?<![a-z])(?:(?:{NUMBERED_THINGS})s?[ *`\"'(]{{1,4}}|{_THING}s?[/_=-]\\*[\"']?)\Z"
)
# "Customer: 4111..." is a line of a chat.
_AFTER_THING_AND_LINK = re.compile(rf"(?<![a-z])(?!user|customer)(?:{NUMBERED_THINGS}){_LINK}$")
_IN_A_LIST = re.compile(
    rf"(?<![a-z])(?:{_LABEL}|{NUMBERED_THINGS})s{_LINK}"
    r"""(?:\d{6,}+[\s\\"'`*,#-]{1,8}+(?:(?:and|or) #?)?)+$"""
)
_CARD_WORD = re.compile(rf"(?<![a-z])(?:{CARD_WORDS}|pay|charge)(?![a-z])")
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])")
_ESCAPE = re.compile(r"\\[nrt]|%[0-9A-F]{2}")
# A fraction, a hash, or an id with a short prefix such as `ord_`.
_PART_OF_AN_ID = re.compile(r"(?:[a-z]|\d[._-]|(?<![a-z])[a-z]{1,4}[_-])\Z")
_GOES_ON = re.compile(r"[A-Za-z]|\.(?!0\b)\d|-\d{5}|-\d+-\d")


def cards_in(text: str, role: Role = Role.NONE) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each card number in a text whose field has this role."""
    position = 0
    while found := _NUMBER.search(text, position):
        end = _card_end(text, found, role)
        if end:
            yield found.start(), end
        position = end or found.start() + 4


def card_shaped(text: str) -> Iterator[re.Match[str]]:
    """Yield every number that has a card's form, even where it is called an id."""
    return (found for found in _PLAIN_NUMBER.finditer(text) if is_card(digits_of(found[0])))


def _card_end(text: str, found: re.Match[str], role: Role) -> int | None:
    start, end = found.start(), found.start("more") if found["more"] else found.end()
    digits, all_digits = digits_of(text[start:end]), digits_of(found[0])
    is_usual = is_card(digits)
    if not (is_usual or _passes_luhn(all_digits) or is_card(digits[:16]) or is_card(digits[:15])):
        return None
    before = _ESCAPE.sub(" ", text[max(start - _CONTEXT, 0) : start])
    before = _CAMEL_CASE.sub(" ", before).lower()
    if _AFTER_CARD_WORD.search(before[-40:]) or (role is Role.CARD and not before.strip()):
        # Here it may be of any network, or run on into its expiry date.
        return end if is_usual else found.end()
    if not is_usual or _PART_OF_AN_ID.search(before[-6:]):
        return None
    is_whole = end - start == len(digits)
    if is_whole and _GOES_ON.match(text, end) and not _CARD_WORD.match(text[end : end + 12]):
        return None
    is_alone = len(text) == end - start or len(text.split(maxsplit=1)) == 1
    if (role in (Role.ID, Role.SUBJECT) and is_alone) or _AFTER_LABEL.search(before[-50:]):
        return None
    if is_whole and (_AFTER_THING.search(before[-30:]) or _IN_A_LIST.search(before)):
        return None
    is_id = _AFTER_THING_AND_LINK.search(before[-40:]) and not _CARD_WORD.search(before[-60:])
    return None if is_whole and is_id else end


def is_card(digits: str) -> bool:
    """It has the length and first digits of a large network's cards, and passes Luhn's check."""
    return _ISSUERS.match(digits) is not None and _passes_luhn(digits)


def _passes_luhn(digits: str) -> bool:
    weighted = (int(digit) * (1 + place % 2) for place, digit in enumerate(reversed(digits)))
    return len(digits) <= 19 and sum(value // 10 + value % 10 for value in weighted) % 10 == 0


def digits_of(text: str) -> str:
    """Return the digits of a number, without the `%20` that may stand between its groups."""
    return "".join(filter(str.isdecimal, text.replace("%20", "")))
