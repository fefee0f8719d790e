"""Values that are known by their own form: keys, e-mail addresses and phone numbers.

Each pattern starts at a boundary or repeats a bounded number of times, so its time is linear.
Where a pattern has groups, the last one is the value and the rest is its setting.

Wherever a pattern could match, in text or in its JSON, one of its hints matches the text in lower
case. Hints start with a literal, which makes them quick, and RE2 can run them.
"""

import re


def _not_after(characters: str) -> str:
    """The start of a value, which in a repr may follow an escape such as `\\n`."""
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

PHONE_HINTS = (r"\d\d",)
# With a country code, in the North American groups, or with a leading zero and separators.
PHONE = re.compile(
    r"(?=[\d+(])" + _not_after(r"\w.+-") + r"(?!\+\d{4,}\.\d)"
    r"(?:\+1(?:[ .()-]{0,2}\d){10}|\+\d(?:[ .()-]{0,2}\d){7,14}"
    r"|(?:1[ .-])?(?:\(\d{3}\) ?|\d{3}[ .-])\d{3}[ .-]\d{4}"
    r"|\(?0\d{1,4}\)?[ /-]\d{3,4}[ -]?\d{3,5}|0\d(?:[ .]\d\d){4})(?!\w|[.-]\d)",
    re.ASCII,
)
