"""Replace sensitive values in text. JSON stays JSON, and keeps its spacing, at any depth."""

import hmac
import json
import re
from collections.abc import Callable, Iterator, Sequence

from shadowloop.records import attributes
from shadowloop.records.patterns import Pattern, compiled
from shadowloop.records.privacy import MASK, MASKED_DOMAIN, Privacy
from shadowloop.rules import sensitive

_Replace = Callable[[re.Match[str]], str]
_Rule = tuple[re.Pattern[str] | Pattern, _Replace]

_STARTS_AS_JSON = re.compile(r'\s*+(?:\{\s*"|\[\s*(?:[\[{"\d-]|null|true|false)|")')
# A string, which a length limit may have left open, a literal, a bracket, or prose to the end.
_TOKEN = re.compile(
    r'"(?:[^"\\]++|\\.?)*+(?P<closing>"(?:\s*:)?)?'
    r"|(?P<literal>-?(?:\d[\d.]*+(?:[eE][+-]?\d+)?|Infinity)|true|false|null|NaN)(?=\s*+(?:[,\]}]|$))"
    r"|(?!\[masked:)[{}\[\]]|(?P<prose>[^\s,].*)",
    re.DOTALL,
)
_IDENTIFIER = re.compile(r"(?:^|[._])id$")
_NOT_CONTENT = frozenset(
    {
        *(attributes.OPERATION, attributes.STATUS, attributes.RUN_SPAN, attributes.LIMITS),
        *(attributes.REQUEST_MODEL, attributes.RESPONSE_MODEL, attributes.RESPONSE_ID),
        *(attributes.AGENT_NAME, attributes.AGENT_VERSION, attributes.TOOL_NAME),
        attributes.PREVIOUS_RESPONSE,
        attributes.RESULT_TYPE,
    }
)
# Each model call repeats the history, so its text is masked and remembered a message at a time.
_MESSAGE_START = '"role":'
_REMEMBERED_CHARACTERS = 4_000_000
_DEEPEST_JSON = 12
_PHONE_DIGITS = 9  # the last ones, which are the same with a country code and without


class Masker:
    """Masking twice changes nothing more, so the collector can follow the SDK."""

    def __init__(
        self, privacy: Privacy, key: str | None = None, **built_in: re.Pattern[str]
    ) -> None:
        self._privacy = privacy
        self._key = key.encode(errors="replace") if key else None
        self._known: dict[tuple[str, bool], str] = {}
        self._remembered = 0
        own: list[_Rule] = [(each, self._own(name)) for name, each in built_in.items()]
        own += [(compiled(each), self._own(name)) for name, each in privacy.patterns.items()]
        secrets = [(each, self._secret) for each in sensitive.SECRETS]
        kinds: list[tuple[bool, Sequence[str], Sequence[_Rule]]] = [
            (privacy.secrets, sensitive.SECRET_HINTS, secrets),
            (privacy.cards, sensitive.CARD_HINTS, [(sensitive.CARD, self._card)]),
            (privacy.emails, sensitive.EMAIL_HINTS, [(sensitive.EMAIL, self._email)]),
            (bool(own), ["^"], own),
            (privacy.phones, [r"\d\d"], [(sensitive.PHONE, lambda found: self._phone(found[0]))]),
        ]
        self._kinds = [
            ([re.compile(hint) for hint in hints], rules) for is_on, hints, rules in kinds if is_on
        ]

    @property
    def hint(self) -> str:
        """A regular expression that matches in any text that needs masks, and in its protobuf."""
        hints = (hint.pattern for hints, _ in self._kinds for hint in hints)
        return "(?i)" + ("|".join(hints) or r"[^\s\S]")

    def text(self, text: str) -> str:
        if not _STARTS_AS_JSON.match(text):
            return self._remembering(text, is_json=False)
        pieces = text.split(_MESSAGE_START)
        return _MESSAGE_START.join([self._remembering(piece, is_json=True) for piece in pieces])

    def attribute(self, name: str, value: str) -> str:
        """An id that merely looks like a card number is kept, or unrelated runs would be joined."""
        if name in _NOT_CONTENT or (value.isdecimal() and _IDENTIFIER.search(name)):
            return value
        return self._by_name(name, value) or self.text(value)

    def integer(self, name: str, value: int) -> str | None:
        """The mask of an attribute, if it needs one. The user's patterns would damage counts."""
        digits = str(value)
        if self._privacy.cards and sensitive.is_card(digits) and not _IDENTIFIER.search(name):
            return self._by_name(name, digits) or self._mask("card", digits)
        return self._by_name(name, digits)

    def _remembering(self, text: str, *, is_json: bool) -> str:
        masked = self._known.get((text, is_json))
        if masked is None:
            masked = self._json(text) if is_json else self._plain(text)
            self._remembered += 200 + len(text)
            if self._remembered > _REMEMBERED_CHARACTERS:
                self._known, self._remembered = {}, 0
            else:
                self._known[text, is_json] = masked
        return masked

    def _rules_for(self, text: str) -> Iterator[_Rule]:
        lower = text.lower()
        for hints, rules in self._kinds:
            if any(hint.search(lower) for hint in hints):
                yield from rules

    def _plain(self, text: str) -> str:
        text = self._without_tool_credentials(text)
        for pattern, replace in self._rules_for(text):
            text = _outside_masks(pattern, replace, text)
        return text

    def _json(self, text: str, depth: int = 0) -> str:
        """Goes token by token rather than parsing, since the text may be a piece or cut short."""
        if not any(self._rules_for(text)):
            return text
        name, list_name = "", ""

        def token(found: re.Match[str]) -> str:
            nonlocal name, list_name
            raw, closing = found[0], found["closing"] or ""
            field, name = name or list_name, ""
            if raw in "{}[]":
                list_name = field if raw == "[" else ""
                return raw
            if found["prose"]:
                return self._plain(raw)
            if found["literal"]:
                return self._literal(field, raw)
            value = _decode(raw[1 : len(raw) - len(closing)])
            if closing.endswith(":"):
                field, name = "", value
            masked = self._by_name(field, value) or self._nested(value, depth)
            return raw if masked == value else _encode(masked, raw)[:-1] + closing

        return _TOKEN.sub(token, self._without_tool_credentials(text))

    def _nested(self, value: str, depth: int) -> str:
        if not _STARTS_AS_JSON.match(value):
            return self._remembering(value, is_json=False)
        return self._json(value, depth + 1) if depth < _DEEPEST_JSON else self._plain(value)

    def _literal(self, field: str, raw: str) -> str:
        """A masked number becomes a string."""
        if not raw.isdecimal():
            return raw
        masked = self._by_name(field, raw) or self._plain(raw)
        return raw if masked == raw else _encode(masked, raw)

    def _by_name(self, name: str, value: str) -> str | None:
        is_secret = self._privacy.secrets and sensitive.names_secret(name, value)
        is_phone = self._privacy.phones and sensitive.PHONE_NAME.search(name[-30:])
        if not (is_secret or is_phone):
            return None
        rest = sensitive.SCHEME.sub("", value)
        if not rest or MASK.fullmatch(rest):
            return None
        if is_secret:
            return value.removesuffix(rest) + self._mask("secret", rest)
        return self._phone(value) if len(_digits(value)) >= 7 else None

    def _without_tool_credentials(self, text: str) -> str:
        if not self._privacy.secrets or not sensitive.MCP_ADDRESS.search(text):
            return text
        return sensitive.MCP_ADDRESS.sub(r"\1\2", sensitive.MCP_HEADERS.sub(r"\1{}", text))

    def _secret(self, found: re.Match[str]) -> str:
        group = found.lastindex or 0
        before, after = found.start(group) - found.start(), found.end(group) - found.start()
        return found[0][:before] + self._mask("secret", found[group]) + found[0][after:]

    def _card(self, found: re.Match[str]) -> str:
        digits = _digits(found[0])
        return self._mask("card", digits) if sensitive.is_card(digits) else found[0]

    def _email(self, found: re.Match[str]) -> str:
        """It stays an address, so that a candidate does not ask the customer for a real one."""
        return f"{self._pseudonym('email', found[0].lower()) or 'someone'}@{MASKED_DOMAIN}"

    def _phone(self, number: str) -> str:
        return self._mask("phone", _digits(number)[-_PHONE_DIGITS:])

    def _own(self, name: str) -> _Replace:
        return lambda found: found[0] and self._mask(name, found[0])

    def _mask(self, kind: str, value: str) -> str:
        pseudonym = self._pseudonym(kind, value)
        return f"[masked:{kind}:{pseudonym}]" if pseudonym else f"[masked:{kind}]"

    def _pseudonym(self, kind: str, value: str) -> str | None:
        """None without a key, since a plain hash of a card or phone number can be reversed."""
        if self._key is None:
            return None
        message = f"{kind}:{value}".encode(errors="replace")
        return hmac.digest(self._key, message, "sha256").hex()[:12]


def _outside_masks(pattern: re.Pattern[str] | Pattern, replace: _Replace, text: str) -> str:
    if "masked" not in text:
        return pattern.sub(replace, text)
    pieces, position = [], 0
    for mask in MASK.finditer(text):
        pieces += [pattern.sub(replace, text[position : mask.start()]), mask[0]]
        position = mask.end()
    return "".join(pieces) + pattern.sub(replace, text[position:])


def _digits(text: str) -> str:
    return "".join(filter(str.isdecimal, text))


def _decode(inside_quotes: str) -> str:
    if "\\" not in inside_quotes:
        return inside_quotes
    try:
        decoded: str = json.loads(f'"{inside_quotes}"', strict=False)
    except ValueError:
        return inside_quotes
    return decoded


def _encode(text: str, like: str) -> str:
    """Letters outside ASCII, and lone surrogates, stay escapes if they came so."""
    return json.dumps(text, ensure_ascii=like.isascii()).encode(errors="backslashreplace").decode()
