"""What secrets, card numbers, e-mail addresses and phone numbers look like.

Each pattern starts at a boundary or repeats a bounded number of times, so its time is linear.
Where a pattern has groups, the last one is the value and the rest is its setting.
"""

import re
from functools import lru_cache

_NAME = (
    r"pass(?:word|wd|phrase)|secret|(?:api|secret|private|access)[ _-]?key"
    r"|(?:access|refresh|auth|authorization|api|id|session|bearer)[_-]?token"
    r"|authorization|cookie|cv[vc]2?"
)
_NAMED = rf"(?i:(?=[abciprs][acdeoprvu])(?:{_NAME}))"  # the lookahead only saves time
_SECRET_NAME = re.compile(rf"(?:{_NAME})$", re.IGNORECASE)
_PAGING = re.compile(r"page|next|cursor|continuation|sync", re.IGNORECASE)
PHONE_NAME = re.compile(
    r"(?:(?<![A-Za-z])(?i:(?:tele|cell)?phone|mobile|fax)|Phone)(?i:[_-]?(?:number|no))?$"
)

_KEY_PREFIXES = (
    r"sk-|[sr]k_(?:live|test)_|whsec_|gh[pousr]_|github_pat_|glpat-|xox[abprs]-|hf_|gsk_|xai-"
)
_WORDS = r"[a-z]{1,15}(?:[_-][a-z]{1,15}\d?){2,12}(?![\w-])"
# What stands for a secret in source code: a comparison, a constant, a variable, a call.
_CODE = (
    r"=|(?:None|True|False|null|true|false)\b|\$(?:[{(]|[A-Z_]+\b)|b?[\"']"
    rf"|[A-Za-z_.]{{1,60}}[(\[]|[\w.]{{0,60}}?{_NAMED}[,)]"
)
_SCHEME = "(?i:bearer|basic) "
SCHEME = re.compile(f"^{_SCHEME}")
_BARE_VALUE = r"""[^\s"'\\,;&<>()\[\]{}]"""
_LAST = r"""[^\s"'\\,;&<>()\[\]{}.?:]"""


def _not_after(characters: str) -> str:
    """The start of a value, which in a repr may follow an escape such as `\\n`."""
    return rf"(?:(?<![{characters}])(?!(?<=\\)[nrt])|(?<=\\[nrt]))"


# Letters of other scripts are no part of a value: Chinese and Japanese put no space before one.
_START = _not_after(r"\w-")
SECRETS = tuple(
    re.compile(pattern, re.ASCII)
    for pattern in (
        r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----(?! [a-z]+ )(?:[\w+/=\s\\]|-(?!----)|[:,])*+"
        r"(?:-----END [A-Z ]{0,30}PRIVATE KEY-----)?",
        # In quotes after a name, however often they are escaped. This goes first, to get it whole.
        rf"""{_NAMED}\\{{0,7}}["']? {{0,3}}[:=] {{0,3}}b?(\\{{0,7}}["'])(?![),]\s|\)[.)])"""
        rf"(?:{_SCHEME})?+((?:(?!\1)(?:\\.|[^\\\n])){{1,500}}+)\1",
        r"""\b(?i:cookie): ([\w.-]{1,100}=[^\r\n"'\\]+)""",
        rf"(?=[sgrwxh]){_START}(?:{_KEY_PREFIXES})(?!{_WORDS})(?=[\w-]{{0,200}}?[A-Z0-9])[\w-]{{20,}}",
        rf"(?=A){_START}(?:A[KS]IA[0-9A-Z]{{16}}\b|AIza[\w-]{{35}}(?![\w+/-]))",
        rf"(?=eyJ){_START}eyJ[\w-]{{8,}}+\.[\w-]{{8,}}+\.[\w-]*",
        r"\b(?i:bearer) +((?=[\w.~+/-]{0,200}?\d)[\w.~+/-]{12,}=*)",
        r"""\b(?i:authorization)["']? ?[:=] ?["']?(?i:basic|bearer|token) ([\w.~+/-]{6,}=*)""",
        r"""://[^\s/:@"']{0,200}:(?!\d+[?#])([^\s/@"'\[]{1,200})@""",
        rf"[?&](?i:key|token|sig|signature)=({_BARE_VALUE}{{12,}})",
        r"""(?:\btoken|(?<!PAGE|NEXT|SYNC)_TOKEN)["']?(?:=|: )["']?"""
        r"((?=[\w.~+/-]{0,200}?\d)[\w.~+/-]{16,}+=*)(?![(\[])",
        # Without quotes: anything but code behind `=`, and otherwise only what is no plain word.
        rf"{_NAMED}=(?!{_CODE})({_BARE_VALUE}+)",
        rf"""{_NAMED}(?:["' ]?:| is:?| =) {{0,3}}(?!{_CODE})"""
        rf"(?={_BARE_VALUE}{{0,200}}?[\d!@#$%^+])({_BARE_VALUE}{{2,500}}{_LAST})",
    )
)

# Wherever a pattern or a name could match, in text or in its JSON, one of its hints matches the
# text in lower case. Hints start with a literal, which makes them quick, and RE2 can run them.
SECRET_HINTS = (
    *("pass(?:w|phrase)", "secret", "key(?:[^a-z]|$)", "token(?:[^s]|$)", "authorization"),
    *(
        "cookie",
        "cv[vc]2?(?:[^a-z0-9]|$)",
        "bearer ",
        "sig(?:nature)?=",
        "server_url",
        r":[\\/]{2,20}[^ @]{0,401}@",
        "eyj",
    ),
    *("akia", "asia[0-9a-z]{16}", "k_(?:live|test)_", r"sk-[\w-]{20}", "whsec_", "gh[pousr]_"),
    *("github_pat_", "glpat-", "xox[abprs]-", "hf_", "gsk_", "xai-", "aiza"),
)
CARD_HINTS = (r"[2-6]\d\d\d(?:(?:[ -]|[^\x00-\x7f]{1,3}|\\+u(?:00a0|202f))?\d){10}",)
EMAIL_HINTS = ("@", r"\\u0040")

# Whole, or in the groups in which cards are printed.
CARD = re.compile(
    r"(?=[2-6])" + _not_after(r"\w+-") + r"(?<!\d\.)"
    r"(?:\d{14,16}|\d{4}([ \xa0\u202f-])(?:\d{4}\1\d{4}\1\d{4}|\d{6}\1\d{4,5}))(?!\w|[.-]\d)",
    re.ASCII,
)
_ISSUERS = re.compile(
    r"(?=\d{16}$)(?:4|5[1-5]|2[2-7]|35|6[0245])|(?=\d{15}$)3[47]|(?=\d{14}$)3(?:0[0-5]|[68])"
)

_LETTER = r"A-Za-z\xc0-\u052f"
_LOCAL = rf"{_LETTER}\d_.+%-"
EMAIL = re.compile(
    rf"{_not_after(_LOCAL)}[{_LOCAL}]{{1,64}}@(?:[{_LETTER}\d_-]{{1,63}}\.){{1,8}}"
    rf"[{_LETTER}]{{2,24}}+(?![\d_])"
)

# With a country code, in the North American groups, or with a leading zero and separators.
PHONE = re.compile(
    r"(?=[\d+(])" + _not_after(r"\w.+-") + r"(?!\+\d{4,}\.\d)"
    r"(?:\+1(?:[ .()-]{0,2}\d){10}|\+\d(?:[ .()-]{0,2}\d){7,14}"
    r"|(?:1[ .-])?(?:\(\d{3}\) ?|\d{3}[ .-])\d{3}[ .-]\d{4}"
    r"|\(?0\d{1,4}\)?[ /-]\d{3,4}[ -]?\d{3,5}|0\d(?:[ .]\d\d){4})(?!\w|[.-]\d)",
    re.ASCII,
)

# A hosted MCP tool carries its server's credentials in headers of any name, or in its address.
MCP_HEADERS = re.compile(r"""(\bheaders["']?\s*[:=]\s*)\{(?:"[^"]*"|'[^']*'|[^{}"'])*+\}""")
MCP_ADDRESS = re.compile(
    r"""(server_url["']?\s*[:=]\s*["']\w+:(?:\\?/){2})(?:[^/?"'\\@]*@)?([^/?"'\\]+)(?:[^"'\\]|\\/)*"""
)


def names_secret(name: str, value: str) -> bool:
    """Whether the value of a field is a secret because of what the field is called."""
    if _ends_as_secret(name[-30:]):
        return True
    is_opaque = len(value) >= 16 and " " not in value
    return is_opaque and name[-5:].lower() == "token" and not _PAGING.search(name)


@lru_cache(maxsize=1024)
def _ends_as_secret(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None


def is_card(digits: str) -> bool:
    """It has the length and first digits of a large network's cards, and passes Luhn's check."""
    if not _ISSUERS.match(digits):
        return False
    weighted = (int(digit) * (1 + place % 2) for place, digit in enumerate(reversed(digits)))
    return sum(value // 10 + value % 10 for value in weighted) % 10 == 0
