"""Detection of values by their own form: keys, e-mail addresses, and phone and card numbers.

Each pattern starts at a boundary or repeats a bounded number of times, so its time is linear. Where
a pattern has groups, the last one is the value and the rest is its context.

A hint is a quick test for a pattern: wherever the pattern could match, in text or in its JSON, one
of its hints matches the text in lower case. Hints start with a literal, and RE2 can run them.
"""

import re
import string
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from shadowloop.rules.masking.names import (
    CARD_WORDS,
    ID_WORDS,
    NUMBER_WORDS,
    NUMBERED_THINGS,
    OTHER_THINGS,
    FieldRole,
)


def _not_after(characters: str) -> str:
    """Return a pattern for a value's start, which in a repr may follow an escaped line break."""
    return rf"(?:(?<![{characters}])(?!(?<=\\)[nrt])|(?<=\\[nrt]))"


_KEY_PREFIXES = (
    *("sk[_-]", "rk_(?:live|test)_", "whsec_", "gh[pousr]_", "github_pat_", "glpat-", "hf_"),
    *("xox[abeprs]-", "xapp-", "gsk_", "xai-", "npm_", "pypi-", "pplx-", "tvly-", "lsv2_", "r8_"),
    *("nvapi-", "shpat_", "dop_v1_", "dckr_pat_", "glsa_", "lin_api_", "ntn_", "GOCSPX-"),
    *(r"SG\.[\w-]{22}\.", r"ya29\.", r"hvs\.", "AGE-SECRET-KEY-"),
)
_WORDS = r"[a-z]{1,15}(?:[_-][a-z]{1,15}\d?){2,12}(?![\w-])"

# Letters of other scripts are no part of a value: Chinese and Japanese put no space before one.
_START = _not_after(r"\w-")
_IN_QUOTES = r"""(\\{0,7}["'])((?:(?!\1).){1,200}+)\1"""

# A hosted MCP tool carries its server's credentials in headers of any name, or in its address.
MCP_HEADERS = re.compile(r"""(\bheaders["']?\s*[:=]\s*)\{(?:"[^"]*"|'[^']*'|[^{}"'])*+\}""")
MCP_ADDRESS = re.compile(
    r"""(server_url["']?\s*[:=]\s*["']\w+:(?:\\?/){2})(?:[^/?"'\\@]*@)?([^/?"'\\]+)(?:[^"'\\]|\\/)*"""
)
ORIGIN = re.compile(r"^(\w+://)(?:[^/?@]*@)?([^/?]+).*", re.DOTALL)

EMAIL_HINTS = ("@", r"\\u0040", "%40")
_LETTER = r"A-Za-z\xc0-\u052f"
_LOCAL = rf"{_LETTER}\d_.+%-"

EMAIL = re.compile(
    rf"{_not_after(_LOCAL)}[{_LOCAL}]{{1,64}}(?:@|%40)(?:[{_LETTER}\d_-]{{1,63}}\.){{1,8}}"
    rf"[{_LETTER}]{{2,24}}+(?![\d_])"
)

SSN_FORM = r"\d{3}-\d\d-\d{4}"
"""The form of a US social security number."""

BUSINESS_CONTACT = re.compile(
    r"\b(?:support|help|info|contact|sales|billing|service|hello|no-?reply)@"
    r"|\b8(?:00|33|44|55|66|77|88)\)?[ .-](?=\d{3}[ .-]\d)",
    re.IGNORECASE,
)
"""The start of a shared mailbox or a toll-free number, which is nobody's personal data."""

PHONE_HINTS = (r"\d\d",)

# A phone number has a country code, the North American groups, or a leading zero and separators.
PHONE = re.compile(
    r"(?=[\d+(])" + _not_after(r"\w.+-") + r"(?!\+\d{4,}\.\d)"
    r"(?:\+1(?:[ .()-]{0,2}\d){10}|\+\d(?:[ .()-]{0,2}\d){7,14}"
    r"|(?:1[ .-])?(?:\(\d{3}\) ?|\d{3}[ .-])\d{3}[ .-]\d{4}"
    r"|\(?0\d{1,4}\)?[ /-]\d{3,4}[ -]?\d{3,5}|0\d(?:[ .]\d\d){4})(?!\w|[.-]\d)",
    re.ASCII,
)

CARD_HINTS = (r"[2-6]\d\d\d(?:(?:[ ._+/-]{1,3}|[^\x00-\x7f]{1,3}|%20|\\+u(?:00a0|20..))?\d){9}",)

_GAP = r"(?: ?[.\u2010-\u2015-] ?|[ \xa0\u2009\u202f]{1,2}|[_+/]|%20)"
# A card number is written whole, or in the groups in which cards are printed.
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
_CONTEXT_CHARS = 120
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
# After this, the digits are part of a fraction, a hash, or an id with a prefix such as `ord_`.
_PART_OF_AN_ID = re.compile(r"(?:[a-z]|\d[._-]|(?<![a-z])[a-z]{1,4}[_-])\Z")
_CONTINUES = re.compile(r"[A-Za-z]|\.(?!0\b)\d|-\d{5}|-\d+-\d")

_LITERAL_START = re.compile(r"[\w @:%-]*(?![?*{])")
_LETTERS = re.compile(r"[a-z]{2,}")
_ONLY_LETTERS = bytes(byte if chr(byte) in string.ascii_lowercase else 32 for byte in range(256))
_MAX_KNOWN_WORDS = 20_000
_MAX_NEW_WORDS = 1_000
_MAX_WORD_CHARS = 30

SECRETS = tuple(
    (hints, re.compile(pattern, re.ASCII))
    for hints, pattern in (
        (
            ["private key"],
            r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY(?: BLOCK)?-----(?! [a-z]+ )"
            r"(?:[\w+/=\s\\]|-(?!----)|[:,])*+"
            r"(?:-----END [A-Z ]{0,30}PRIVATE KEY(?: BLOCK)?-----)?",
        ),
        (
            [r"sk[_-][\w-]{20}", *(prefix.lower() for prefix in _KEY_PREFIXES[1:])],
            rf"{_START}(?:{'|'.join(_KEY_PREFIXES)})(?!{_WORDS})"
            r"(?=[\w-]{0,200}?[A-Z0-9])[\w-]{20,}",
        ),
        (
            ["akia", "asia[0-9a-z]{16}", "aiza"],
            rf"(?=A){_START}(?:A[KS]IA[0-9A-Z]{{16}}\b|AIza[\w-]{{35}}(?![\w+/-]))",
        ),
        ([r"eyj[\w-]{8}"], rf"(?=eyJ){_START}eyJ[\w-]{{8,}}+\.[\w-]{{8,}}+\.[\w-]*"),
        (["bearer "], r"\b(?i:bearer) +((?=[\w.~+/-]{0,200}?\d)[\w.~+/-]{12,}=*)"),
        (["cookie: "], r"""\b(?i:cookie): ([\w.-]{1,100}=[^\r\n"'\\]+)"""),
        (
            [r":[\\/]{2,20}[^ @]{0,401}@"],
            r"""://(?:[^\s/:"']{0,200}:(?!\d+[?#]|\$[{A-Z]|[{<*])([^\s/"'\[]{1,200})"""
            r"|([0-9A-Za-z]{24,200}))@",
        ),
        (
            [r"lt;/"],
            r"&lt;(?i:[\w:]{0,30}(?:password|secret|api_?key|token))&gt;([^\n]{1,200}?)&lt;/",
        ),
        (
            ["password-stdin", "with-token"],
            r"""echo (?:-n )?["']?+([^\s"'$|]{1,500})["']? ?\|[^|\n]{1,200}?"""
            r"--(?:password-stdin|with-token)",
        ),
        (["htpasswd "], r"""htpasswd -\w{0,5}b\w{0,5} (?:\S+ ){2}["']?([^\s"'$]+)"""),
        (["smbclient "], r"""smbclient [^\n%]{0,200}?-U ?["']?[\w.\\/-]+%([^\s"'$]+)"""),
        (["secret set "], r"""secret set [^\n]{0,200}?--(?:body|value)[ =]["']?+([^\s"'$]+)"""),
        (["sqlplus "], r"sqlplus (?:-\w+ )?\w+/([^\s@$]+)"),
        ([r"@tcp\("], r"""\w:([^\s:"']{1,200})@tcp\("""),
        (
            ["key=", "sig(?:nature)?="],
            r"""[?&](?i:key|sig|(?:x-\w{1,8}-)?signature)=([^\s"'\\,;&<>()\[\]{}]{12,})""",
        ),
        (
            [r"hooks(?:\.slack|\\*/\d)", r"telegram\.org"],
            r"(?:hooks\.slack\.com/services/\w+/\w+/|/api/webhooks/\d+/|telegram\.org/bot)"
            r"([\w:-]{20,})",
        ),
        (
            ["identified ", "password "],
            r"(?:(?i:identified (?:with \w+ )?by|with (?:encrypted )?password)|PASSWORD) "
            + _IN_QUOTES,
        ),
    )
)
"""The patterns of secrets, each after its hints."""


def cards_in(text: str, role: FieldRole = FieldRole.NONE) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each card number in a text whose field has this role.

    One number in ten passes Luhn's check, so the words before a number tell a card from an id.
    """
    position = 0
    while found := _NUMBER.search(text, position):
        end = _card_end(text, found, role)
        if end:
            yield found.start(), end
        position = end or found.start() + 4


def card_shaped(text: str) -> Iterator[re.Match[str]]:
    """Yield every number that has a card's form, even where it is called an id."""
    return (found for found in _PLAIN_NUMBER.finditer(text) if is_card(digits_of(found[0])))


def is_card(digits: str) -> bool:
    """Return whether digits have a large network's length and prefix, and pass Luhn's check."""
    return _ISSUERS.match(digits) is not None and _passes_luhn(digits)


def splice(text: str, changes: Iterable[tuple[int, int, str]]) -> str:
    """Return a text with each change made, given in order as its start, end and replacement.

    A change that overlaps an earlier one is skipped.
    """
    pieces, position = [], 0
    for start, end, replacement in changes:
        if start >= position:
            pieces += [text[position:start], replacement]
            position = end
    return "".join(pieces) + text[position:]


def digits_of(text: str) -> str:
    """Return the digits of a number, without the `%20` that may stand between its groups."""
    return "".join(filter(str.isdecimal, text.replace("%20", "")))


class HintIndex:
    """Selects the rules that could match a text, by their hints.

    Running every hint on every text would be slow. Most hints begin with some letters, so a hint
    runs only if those are in a word of the text. The letters that each word holds are cached.
    """

    def __init__(self, by_rule: Mapping[Hashable, Sequence[str]]) -> None:
        self.sources = [hint for hints in by_rule.values() for hint in hints]
        self._by_letters: dict[bytes, list[tuple[re.Pattern[str], Hashable]]] = defaultdict(list)
        for rule, hints in by_rule.items():
            for hint in hints:
                start = _LITERAL_START.match(hint)
                letters = _LETTERS.search(start[0]) if start else None
                key = letters[0].encode() if letters else b""
                self._by_letters[key].append((re.compile(hint), rule))
        self._always = self._by_letters.pop(b"", [])
        self._any_letters = re.compile(b"|".join(self._by_letters) or b"$^")
        self._plain_words: set[bytes] = set()
        self._letters_by_word: dict[bytes, list[bytes]] = {}

    def rules_for(self, text: str) -> set[Hashable]:
        """Return the rules of which a hint matches the text in lower case."""
        lower = text.lower()
        tests = self._always
        words = set(lower.encode("ascii", "replace").translate(_ONLY_LETTERS).split())
        if words := words - self._plain_words:
            tests = tests + [
                test for key in self._letters_in(words) for test in self._by_letters[key]
            ]
        return {rule for hint, rule in tests if hint.search(lower)}

    def _letters_in(self, words: set[bytes]) -> set[bytes]:
        if len(words) > _MAX_NEW_WORDS:  # Such as a picture in base64.
            joined = b" ".join(words)
            return {letters for letters in self._by_letters if letters in joined}
        if len(self._plain_words) + len(self._letters_by_word) > _MAX_KNOWN_WORDS:
            self._plain_words, self._letters_by_word = set(), {}
        present: set[bytes] = set()
        for word in words:
            found = self._letters_by_word.get(word)
            if found is None and self._any_letters.search(word):
                found = [letters for letters in self._by_letters if word.find(letters) >= 0]
            if found:
                present.update(found)
            if len(word) > _MAX_WORD_CHARS:
                continue
            if found:
                self._letters_by_word[word] = found
            else:
                self._plain_words.add(word)
        return present


def _card_end(text: str, found: re.Match[str], role: FieldRole) -> int | None:
    """Return where the card number that starts at a match ends, or None if it is no card."""
    start, end = found.start(), found.start("more") if found["more"] else found.end()
    digits, all_digits = digits_of(text[start:end]), digits_of(found[0])
    is_known_network = is_card(digits)
    if not (
        is_known_network or _passes_luhn(all_digits) or is_card(digits[:16]) or is_card(digits[:15])
    ):
        return None
    before = _ESCAPE.sub(" ", text[max(start - _CONTEXT_CHARS, 0) : start])
    before = _CAMEL_CASE.sub(" ", before).lower()
    if _AFTER_CARD_WORD.search(before[-40:]) or (role is FieldRole.CARD and not before.strip()):
        # Here it may be of any network, or run on into its expiry date.
        return end if is_known_network else found.end()
    if not is_known_network or _PART_OF_AN_ID.search(before[-6:]):
        return None
    is_whole = end - start == len(digits)
    if is_whole and _CONTINUES.match(text, end) and not _CARD_WORD.match(text[end : end + 12]):
        return None
    is_alone = len(text) == end - start or len(text.split(maxsplit=1)) == 1
    is_id_field = role in (FieldRole.ID, FieldRole.SUBJECT) and is_alone
    if is_id_field or _AFTER_LABEL.search(before[-50:]):
        return None
    if is_whole and (_AFTER_THING.search(before[-30:]) or _IN_A_LIST.search(before)):
        return None
    is_id = _AFTER_THING_AND_LINK.search(before[-40:]) and not _CARD_WORD.search(before[-60:])
    return None if is_whole and is_id else end


def _passes_luhn(digits: str) -> bool:
    weighted = (int(digit) * (1 + index % 2) for index, digit in enumerate(reversed(digits)))
    return len(digits) <= 19 and sum(value // 10 + value % 10 for value in weighted) % 10 == 0
