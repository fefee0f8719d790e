"""Patterns for the names, addresses and other details of people, and for the fields that hold them.

They are too slow and too broad to apply to every span, so only suites use them. The patterns for
prose read English.
"""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from functools import lru_cache
from typing import Literal

from shadowloop.rules.masking.names import PHONE_WORDS
from shadowloop.rules.masking.patterns import SSN_FORM

PersonalKind = Literal["name", "street", "phone", "born", "code", "account"]
"""A kind of personal value. An "account" is a login, which may be made of a person's names."""

# The last digits of a phone number are the same however it is dialled.
LOCAL_DIGITS = 7
DIALLED_NUMBER = re.compile(r"(?<![\d.])\d(?:[ .()-]{0,2}\d){6,}+")

DIGIT = re.compile(r"\d")
TOKEN = re.compile(r"[^\W_]+")
WORD = re.compile(r"(?:[^\W\d_][\u0300-\u036f]?)+")


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_ROADS = (
    "street st avenue ave road rd boulevard blvd lane ln drive dr court ct way place pl terrace "
    "circle parkway pkwy highway hwy square trail crescent close plaza alley"
)
_UNITS = "suite ste apt apartment unit flat"
STREET_WORDS = _words(f"{_ROADS} {_UNITS} po box floor th nd north south east west")
UNIT = re.compile(
    r"\b(?i:suite|ste|apt|apartment|p\.?o\.? box)\.?[ #:*]{1,5}(?P<unit>\d{1,6}[A-Za-z]?)\b"
)

_CAPITALISED = r"[A-ZÀ-ÖØ-ÞĀ-Я][^\W\d_]{0,30}(?:['\u2019-][A-ZÀ-Þ][^\W\d_]{1,30})?(?!\w)"
_ROAD = "|".join(_ROADS.title().split())
STREET = re.compile(
    rf"(?<![\w.$#-])\d{{1,5}}[A-Za-z]? (?:(?:{_CAPITALISED}\.?|\d{{1,3}}(?:st|nd|rd|th)) ){{1,3}}"
    rf"(?:{_ROAD})\b"
    r"|(?<![\w.$#-])\d{1,5} (?:[A-Za-z]{2,20} ){1,2}(?i:street|avenue|ave|road|boulevard|blvd)\b"
    r"|\b[A-ZÄÖÜ]\w{2,30}(?:straße|strasse|weg|platz|gasse|straat|laan|gatan) \d{1,4}[a-z]?\b"
    rf"|\b\d{{1,4}},? (?:[Rr]ue|[Cc]hemin) (?:(?:de|du|des|la) ){{0,2}}{_CAPITALISED}"
)

_NAME = (
    rf"{_CAPITALISED}(?: (?:[A-Z]\. |(?:van|von|de|der|da|bin|al) ){{0,2}}{_CAPITALISED}){{0,3}}"
)
_FULL_NAME = rf"(?={_CAPITALISED} [A-ZÀ-ÖØ-Þ]){_NAME}"
PEOPLE = _words(
    "customer user client member passenger guest patient employee driver recipient sender contact "
    "person owner holder cardholder traveler traveller caller buyer payee beneficiary doctor "
    "student applicant attendee host author wife husband son daughter mother father friend"
)
_PERSON = "|".join(sorted(PEOPLE))
_WHOSE = f"my|his|her|first|last|full|family|maiden|pet|{_PERSON}"
NAME = re.compile(_NAME)
FULL_NAME = re.compile(_FULL_NAME)
ASKS_FOR_NAME = re.compile(r"\byour (?:\w+ )?name\b", re.IGNORECASE)
# Any long number that comes with these words, or in answer to them, is taken to be personal.
SECRET_NUMBER = re.compile(
    r"\b(?:pin|passcode|ssn|(?:passport|account|card|security|licen[cs]e) number)\b", re.IGNORECASE
)
LONG_NUMBER = re.compile(r"(?<![\w$€£#-])(?<!\d[.,/])\d{4,20}(?!\w|[.,/-]\d)")
_IBAN = r"[A-Z]{2}\d\d(?: ?[A-Z\d]{4}){3,7}(?: ?\d{1,3})?"
_IS = r"(?: is|'s|:)?[ *\"']{1,5}"

# These patterns find a personal value by the words around it. The first group is the value.
IN_PROSE: tuple[tuple[PersonalKind, re.Pattern[str]], ...] = (
    (
        "name",
        re.compile(rf"\b(?i:(?:{_WHOSE})(?:'s)? name){_IS}({_NAME})"),
    ),
    (
        "name",
        re.compile(r"\b[Mm]y name(?: is|'s) ([a-z]{2,30}(?: [a-z]{2,30})?)(?= and\b|[,.!]|$)"),
    ),
    ("name", re.compile(rf"\b(?:(?:Mr|Mrs|Ms|Miss|Dr)\.?|[Tt]he name(?: is|'s)) ({_NAME})")),
    (
        "name",
        re.compile(rf"\b(?i:i am|i['\u2019]m|this is) ({_FULL_NAME})(?= and\b| here\b|[,.!]|$)"),
    ),
    ("name", re.compile(rf"\b(?:[Mm]y|[Yy]our) (?:{_PERSON}),? ({_FULL_NAME})")),
    ("name", re.compile(rf"\b(?:Hi|Hello|Dear|Thanks|Thank you),? ({_NAME})(?=[,.!]|$)")),
    (
        "account",
        re.compile(rf"\b(?i:user ?(?:id|name)){_IS}([a-z]{{2,30}}[_.][a-z]{{2,30}}_?\d*)\b"),
    ),
    ("code", re.compile(rf"\b(?i:zip|zip ?code|post(?:al)? ?code){_IS}(\d{{4,6}})\b")),
    ("code", re.compile(r", [A-Z]{2},? (\d{5})\b")),
    ("code", re.compile(r"\b([A-Z]{1,2}\d[A-Z\d]? \d[A-Z]{2}|[A-Z]\d[A-Z] \d[A-Z]\d)\b")),
    ("code", re.compile(r"\b(?:ending (?:in|with)|ends (?:in|with))[ *]{1,3}(\d{4})\b")),
    ("code", re.compile(rf"\b({SSN_FORM}|{_IBAN})\b")),
    (
        "code",
        re.compile(
            rf"\b(?i:pin|ssn|(?:passport|account|security) number){_IS}([A-Z]*\d{{4,20}})\b"
        ),
    ),
    ("phone", re.compile(rf"\b(?i:phone|phone number|mobile|cell){_IS}(\d{{7,15}})\b")),
    ("born", re.compile(r"\b(?i:born|birth|birthday|birthdate|dob)\b\D{0,20}?(\w[^\n]{5,24})")),
)

_MONTH_NAMES = (
    "January February March April May June July August September October November December"
)
MONTHS = _MONTH_NAMES.split()
_MONTH = rf"(?P<m>(?i:{'|'.join(f'{name}|{name[:3]}' for name in MONTHS)}))\.?"
_DAY, _YEAR = r"(?P<d>\d\d?(?:st|nd|rd|th)?)", r"(?P<y>(?:19|20)\d\d)"
_DATE_SPELLINGS = [
    re.compile(rf"(?<!\w){spelling}(?!\d)")
    for spelling in (
        rf"{_YEAR}[-/.](?P<m>\d\d?)[-/.](?P<d>\d\d?)",
        rf"{_YEAR}(?P<m>\d\d)(?P<d>\d\d)",
        rf"(?P<m>\d\d?)[-/](?P<d>\d\d?)[-/]{_YEAR}",
        rf"(?P<d>\d\d?)[-/.](?P<m>\d\d?)[-/.]{_YEAR}",
        rf"{_MONTH} {_DAY},? {_YEAR}",
        rf"{_DAY}(?: of)?[ -]{_MONTH},?[ -]{_YEAR}",
    )
]
_ANY_YEAR = re.compile(r"(?:19|20)\d\d")

# These words may follow "Hello" or stand in a name field, but are not names.
NON_NAMES = PEOPLE | _words(
    """i a an the and or of for to in is it my me you your yes no not none null unknown na ok okay
    sure sorry hi hello hey thanks thank please there again all everyone team sir madam mr mrs ms
    miss dr jr sr name first last full id test string support agent assistant account zip code
    email number here why what bye goodbye anonymous redacted masked"""
)
# These names are also common words, so they are replaced only where they are used as names.
AMBIGUOUS_NAMES = _words(
    """will may mark bill rose grace hope joy faith dawn april june august summer brown white black
    green gray grey gold silver young long short little small king price cook baker park hall hill
    wood stone field lane day love rich page chase frank max pat sue rob ray guy art drew chip
    penny carol jack case ward bell ford fox west north best good free cash banks card post read
    call back low he so do an on go can man sun van von de der da bin al"""
)

_FIELDS: tuple[tuple[PersonalKind, str], ...] = (
    ("account", rf"(?:{_PERSON}) ?id|user ?name|login"),
    (
        "name",
        rf"(?:first|last|middle|given|family|full|maiden|sur|fore|nick|legal|{_PERSON}) ?names?",
    ),
    ("name", r"[fl]name|name on card|vorname|nachname|prenom|apellidos?|security answer ?\d?"),
    ("born", r"dob|birth ?(?:day|date)|date of birth|born|geburtsdatum"),
    ("phone", rf"(?:{PHONE_WORDS}|tel|msisdn)(?: ?(?:number|no))?s?"),
    (
        "code",
        r"(?:ip|mac|wallet) address|(?:zip|postal|post) ?code|zip|plz|last ?(?:four|4)(?: digits)?",
    ),
    ("code", r"ssn|iban|imei|iccid|pin|(?:tax|national) id|licen[cs]e plate|passport|mrn"),
    ("code", r"(?:account|card|routing|passport|licen[cs]e|security|insurance) ?(?:number|no)"),
    ("street", r"(?:street|addr|address(?:es)?|address ?line)(?: name)? ?\d?|line ?[12]|strasse"),
)
_FIELD_PATTERNS = [(kind, re.compile(rf"(?:^| )(?:{names})$")) for kind, names in _FIELDS]


@lru_cache(maxsize=4096)
def field_words(field: str) -> str:
    """Return a field's name as lower-case words, so that `firstName` and `First Name` are equal."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", field[-80:])
    return " ".join(re.findall(r"[^\W_]+", spaced.lower()))


@lru_cache(maxsize=4096)
def kind_of_field(field: str, personal_fields: frozenset[str]) -> PersonalKind | None:
    """Return the kind of personal value that a field holds, or None.

    `personal_fields` has the `field_words` of the further fields that the user says are personal.
    """
    words = field_words(field)
    kind = next((kind for kind, names in _FIELD_PATTERNS if names.search(words)), None)
    if words in personal_fields and kind in (None, "account"):
        return "name" if words.endswith("name") and kind is None else "code"
    return kind


def folded(word: str) -> str:
    """Return a word in lower case and without accents."""
    if word.isascii():
        return word.lower()
    plain = unicodedata.normalize("NFKD", word.casefold())
    return "".join(character for character in plain if not unicodedata.combining(character))


def local_digits(number: str) -> str:
    """Return the digits by which a phone number is recognised."""
    return "".join(DIGIT.findall(number)[-LOCAL_DIGITS:])


def dates_in(text: str) -> Iterator[tuple[re.Match[str], date]]:
    """Yield each date in a text, after its match, whose groups are `y`, `m` and `d`.

    Where day and month could be swapped, both readings are yielded, the month first.
    With dots, the day always comes first.
    """
    for spelling in _DATE_SPELLINGS if _ANY_YEAR.search(text) else ():
        for found in spelling.finditer(text):
            month = found["m"]
            if month.isalpha():
                month = str([name[:3] for name in MONTHS].index(month[:3].title()) + 1)
            with suppress(ValueError):
                yield found, date(int(found["y"]), int(month), int(found["d"].rstrip("stndrh")))
