"""Detection of secrets that follow their name in settings, headers, logs, code and prose.

Without quotes, a name is as often followed by a variable, a type or a remark as by its value.
"""

import re
from collections.abc import Container, Iterator

from shadowloop.rules.masking.names import COMMON_WORDS, FieldRole, role_of, secret_start
from shadowloop.rules.masking.structures import QUOTED

# These words stand between a name and its value, as in "the password has been updated to".
_CHANGED = (
    r"(?: (?:has|been|was|is|now|will|be|successfully|you)){0,4}"
    r" (?:updated|changed|set|reset|now|provided|gave|chose)"
    r"(?: successfully| by(?: the user| you))?"
)
_ASSIGNMENT = re.compile(
    r"(?:(?<![\w.-])(?!(?<=\\)[nrt])|(?<=\\[nrt]))"
    r"(?P<name>(?:(?i:api|secret|private|access|auth|license|security|seed|page|next) (?!is ))?"
    r"[\w.-]++)"
    r"""(?:(?:\\{0,7}["']\]?|\*\*|`)?+"""
    r"""(?P<sign>[ \t]{0,20}+(?:: (?:str|string) =|:=|=>|=(?!=)|:(?![:/])))(?:\*\*)?"""
    rf"|(?: for [\w@.-]++)?(?:{_CHANGED})?"
    r"(?P<verb> is:?| was| to|'s|(?<=[a-z]):)(?= ))(?P<space>[ \t]{0,20}+)",
    re.ASCII,
)
# These settings are written with a space, as in a Dockerfile, .netrc and redis.conf.
_SETTING = re.compile(
    r"\b(?:(?:ENV|setx?|setenv|login [\w@.-]++) |(?=requirepass ))(?P<name>[\w.:/-]++)"
    r"(?P<space> ++)(?![=:])",
    re.ASCII,
)
_QUOTED = re.compile(rf"[bu]?{QUOTED}(?P<closing>(?P=quote))?|`(?P<code>[^`\n]{{1,500}})`")
# The quote that ends a prompt, as in `input("Password: ")`, opens no value.
_AFTER_A_STRING = re.compile(r"[),;](?:\s|$)|\)[.)]| [+%] ")
_SCHEME = r"(?:(?i:bearer|basic|token|apikey|bot|negotiate|ntlm) )?"
_WORD = re.compile(rf"""{_SCHEME}[^\s"'`\\,;&<>()\[\]{{}}]++""")
_SHELL_WORD = re.compile(r"""(?:[^\s"'`\\;]|;(?=\S)|\\(?![nrt\\"'\s]))++""")
_TO_SEMICOLON = re.compile(r"""\{[^{}\n]{1,200}\}|[^;"'\\\n]{1,200}+(?=;)""")
_REST_OF_LINE = re.compile(r"(?:[^\r\n\\ ]|\\(?![nr\\])| (?!#)){1,200}+(?=[\r\n\\]| #|$)")
_LINE_START = re.compile(r"(?:^|\n|\\n)[ \t>*-]*(?:export )?$")

_PLACEHOLDER = re.compile(
    r"\$(?:[{(]|[A-Z_]+\b|[a-z_]+$)|\{\{|\{\w*\}$|%[s(]|%\w+%$"
    r"|<[^<>]*>$|[*xX.•]{3,}$|!\w+ |[|>][+-]?$"
)
_CODE = re.compile(
    r"""[A-Za-z_][A-Za-z_.]{0,60}[(\[]|[A-Za-z_]{2,}(?:\.[A-Za-z_]{2,})+[,;)]?$|[\[{(]|[a-z]?["']"""
    r"|(?:[A-Z][a-z]+)*(?:Str|String|Type|Field|Bytes|Any)\b|await |new |lambda|https?://"
)
_VARIABLE = re.compile(r"[a-z]+(?:_[a-z]+)+|[A-Z]+(?:_[A-Z]+)*|[a-z]+(?:[A-Z][a-z]+)+")
_PASSWORD_NAMES = ("password", "passphrase", "passcode")
_HAS_SYMBOL = re.compile(r"[\d!@#$%^+]")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_ADJECTIVE = re.compile(r"(?:ed|ing|ly|[ai]ble|ive|ous|ful|less|al|en|ic|ent|ant)$")
_SENTENCE_END = re.compile(r"""[.!,]?(?:$|\n|\\n|["'])|[.,] """)


def assigned_secrets_in(text: str, skipped: Container[int]) -> Iterator[tuple[int, int, FieldRole]]:
    """Yield the start, end and role of each value that follows a secret's name.

    `skipped` has the starts of values that are known to be something else.
    """
    for pattern in (_ASSIGNMENT, _SETTING):
        position = 0
        while found := pattern.search(text, position):
            position = found.end()
            role = role_of(found["name"])
            if role >= FieldRole.SECRET and (span := _value_after(found, role)):
                if span[0] not in skipped:
                    yield *span, role
                position = span[1]


def is_literal(value: str, role: FieldRole) -> bool:
    """Return whether a value without quotes is itself the secret, and not code or a remark."""
    if role in (FieldRole.LOGIN, FieldRole.ATTACHED):
        value = value[secret_start(role, value) or 0 :]
    if _PLACEHOLDER.match(value) or _CODE.match(value):
        return False
    words = value.lower().split()
    if len(words) == 1:
        is_name = _VARIABLE.fullmatch(value.rstrip(",;")) and _is_secret_name(value)
        return words[0].strip(".,;:?") not in COMMON_WORDS and not is_name
    if secret_start(role, value):  # It begins with a scheme.
        return True
    is_phrase = value.islower() and all(word.isalpha() for word in words)
    return is_phrase and sum(word in COMMON_WORDS for word in words) * 3 < len(words)


def _is_secret_name(value: str) -> bool:
    return role_of(value) >= FieldRole.SECRET and value.count("_") < 4


def _value_after(name: re.Match[str], role: FieldRole) -> tuple[int, int] | None:
    """Return the start and end of the secret after a matched name, or None if none follows."""
    text, start = name.string, name.end()
    sign, verb = name.groupdict().get("sign"), name.groupdict().get("verb")
    if quoted := _QUOTED.match(text, start):
        group = "quoted" if quoted["quote"] else "code"
        is_cut_short = quoted.end() == len(text) and not verb
        is_whole = quoted["closing"] or quoted["code"] or is_cut_short
        is_value = not (_AFTER_A_STRING.match(quoted[group]) or _PLACEHOLDER.match(quoted[group]))
        return quoted.span(group) if is_whole and is_value else None

    before = text[max(name.start() - 40, 0) : name.start()]
    opens_line = _LINE_START.search(before) is not None
    if sign == "=" and not name["space"]:
        return _value_after_equals(name, role, before, opens_line)
    line = _REST_OF_LINE.match(text, start) if opens_line and sign else None
    if line and is_literal(value := line[0].rstrip(" ,;"), role):
        is_variable = sign and "=" in sign and _VARIABLE.fullmatch(value)
        if not is_variable and secret_start(role, value) is not None:
            return start, start + len(value)
    word = _WORD.match(text, start)
    if word is None or text.startswith(("(", "["), word.end()):
        return None
    value = word[0].rstrip(".?:")
    end = start + len(value)
    if not value or not is_literal(value, role):
        return None
    if not (sign or verb) or secret_start(role, value):
        return start, end
    if _HAS_SYMBOL.search(value.rstrip("!")):
        # A small number is a measure, as in "the password is 8 characters long".
        is_measure = len(value) < 3 or (verb and value.isdecimal() and role is FieldRole.TOKEN)
        return None if is_measure or (verb and _DATE.match(value)) else (start, end)
    states_password = verb not in (" to", "'s", ":") and name["name"].lower() in _PASSWORD_NAMES
    is_word = (
        states_password and not _ADJECTIVE.search(value) and value.rstrip("!") not in COMMON_WORDS
    )
    return (start, end) if is_word and _SENTENCE_END.match(text, end) else None


def _value_after_equals(
    name: re.Match[str], role: FieldRole, before: str, opens_line: bool
) -> tuple[int, int] | None:
    """Return the start and end of the secret in `name=value`, where the value has no quotes."""
    text, start = name.string, name.end()
    found = None
    if before.endswith((";", "; ")):  # A connection string.
        found = _TO_SEMICOLON.match(text, start)
        if found and not _PLACEHOLDER.match(found[0]):
            return found.span()
    if name["name"].isupper() and not before.endswith(("?", "&", "(", ";", ", ")):
        found = _SHELL_WORD.match(text, start)
    elif opens_line and not before.endswith(" "):  # A properties file.
        line = _REST_OF_LINE.match(text, start)
        found = line if line and "=" not in line[0].rstrip("=") and " " not in line[0] else None
    found = found or _WORD.match(text, start)
    if found is None or _CODE.match(text[start : found.end() + 1].rstrip(" \n\"'")):
        return None
    value = found[0]
    is_argument = text.startswith((",", ")"), found.end()) and (
        before.endswith(("(", ", ", "  ")) and (value.isalpha() or _VARIABLE.fullmatch(value))
    )
    is_default = value.lower() in ("password", "secret") and name["name"].lower() != value
    is_reference = text.startswith(("${", "$("), start)
    if is_argument or is_reference or not (is_default or is_literal(value, role)):
        return None
    return found.span()
