"""Masking of sensitive values in text, and detection of those that it holds."""

import bisect
import hmac
import json
import re
import secrets
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple
from urllib.parse import unquote

from shadowloop.records import attributes
from shadowloop.records.privacy import MASK, MASKED_DOMAIN, Privacy, kind_of
from shadowloop.records.settings import Pattern, compiled
from shadowloop.rules.masking import commands, names, patterns
from shadowloop.rules.masking.assignments import assigned_in, is_literal
from shadowloop.rules.masking.names import FieldRole, attribute_role, label_role, secret_start
from shadowloop.rules.masking.patterns import HINTS, Hints, card_shaped, cards_in, digits_of
from shadowloop.rules.masking.structures import Node, fields_in, read_json, with_roles

_Replace = Callable[[re.Match[str]], str]

_STARTS_AS_JSON = re.compile(r'\s*+(?:\{\s*"|\[\s*(?:[\[{"\d-]|null|true|false)|")')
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
_SHORTEST_CARD = 10**12


class _Found(NamedTuple):
    start: int
    end: int
    kind: str


class Masker:
    """Masks text and attributes. Masking twice changes nothing, so ingest can follow the SDK.

    Args:
        key: The key for pseudonyms. Without one, all values of a kind get the same mask.
        subjects: Further attributes and labels that hold the id of a user or a conversation.
        built_in: Further patterns, by the kind that their masks name.
    """

    def __init__(
        self,
        privacy: Privacy,
        key: str | None = None,
        subjects: Collection[str] = (),
        **built_in: re.Pattern[str],
    ) -> None:
        self._privacy = privacy
        self._key = key.encode(errors="replace") if key else None
        self._subjects = frozenset(subjects)
        self._known_prose: dict[str, str] = {}
        self._known_json: dict[str, str] = {}
        self._remembered = 0
        own: dict[str, re.Pattern[str] | Pattern] = {**built_in}
        own |= {name: compiled(each) for name, each in privacy.patterns.items()}
        self._own = [(pattern, self._own_mask(name)) for name, pattern in own.items()]
        hints: dict[Hashable, Sequence[str]] = {}
        if privacy.secrets:
            hints |= {"names": names.HINTS, "commands": commands.HINTS}
            hints |= {pattern: each for each, pattern in patterns.SECRETS}
        for rule, is_on, each in (
            ("cards", privacy.cards, HINTS),
            ("emails", privacy.emails, patterns.EMAIL_HINTS),
            ("phones", privacy.phones, patterns.PHONE_HINTS),
            ("own", bool(own), ["^"]),
        ):
            if is_on:
                hints[rule] = each
        self._hints = Hints(hints)

    @property
    def hint(self) -> str:
        """A regular expression that matches in any text that needs masks, and in its protobuf."""
        return "(?i)" + ("|".join(self._hints.sources) or r"[^\s\S]")

    def text(self, text: str) -> str:
        """Return a text, which may be JSON, with its sensitive values masked."""
        if not _STARTS_AS_JSON.match(text):
            return self._prose(text)
        pieces = []
        for piece in text.split(_MESSAGE_START):
            masked = self._known_json.get(piece)
            if masked is None:
                masked, is_enough = self._json(piece)
                if not is_enough:
                    return self._json(text)[0]
                self._known_json[piece] = masked
                self._count_remembered(piece)
            pieces.append(masked)
        return _MESSAGE_START.join(pieces)

    def json(self, text: str, role: FieldRole) -> str:
        """Return masked JSON, for the value of a field with this role."""
        return self._json(text, role)[0] if role else self.text(f"[{text}]")[1:-1]

    def role(self, name: str) -> FieldRole:
        """Return what an attribute's name says about its value."""
        return FieldRole.SUBJECT if name in self._subjects else attribute_role(name)

    def attribute(self, name: str, value: str, role: FieldRole | None = None) -> str:
        """Return an attribute's masked text. Give `role` where its name is not all that counts."""
        if name in _NOT_CONTENT:
            return value
        role = self.role(name) if role is None else role
        return self._value(value, role) if role else self.text(value)

    def integer(self, value: int, role: FieldRole) -> str | None:
        """Return a number's mask, if it needs one. The user's patterns would damage counts."""
        if not role and value < _SHORTEST_CARD:
            return None
        digits = str(value)
        is_card = self._privacy.cards and any(cards_in(digits, role))
        return self._by_role(digits, role) or (self._mask("card", digits) if is_card else None)

    def without_card_shapes(self, text: str) -> str:
        """Return a text in which every number that could be a card is masked, even an id."""
        found = (_Found(*each.span(), "card") for each in card_shaped(text))
        return self._replaced(text, found)

    def _prose(self, text: str) -> str:
        masked = self._known_prose.get(text)
        if masked is None:
            masked = self._known_prose[text] = self._plain(text)
            self._count_remembered(text)
        return masked

    def _count_remembered(self, text: str) -> None:
        self._remembered += 200 + len(text)
        if self._remembered > _REMEMBERED_CHARACTERS:
            self._known_prose, self._known_json, self._remembered = {}, {}, 0

    def _value(self, value: str, role: FieldRole, depth: int = 0) -> str:
        is_json = _STARTS_AS_JSON.match(value) is not None
        if not (is_json and role > FieldRole.SECRET) and (masked := self._by_role(value, role)):
            return masked
        if is_json and not (role or depth):
            return self.text(value)
        if is_json and depth < _DEEPEST_JSON:
            return self._json(value, role, depth)[0]
        if role in (FieldRole.ID, FieldRole.SUBJECT, FieldRole.CARD):
            return self._plain(value, role)
        return self._prose(value)

    def _by_role(self, value: str, role: FieldRole) -> str | None:
        if role is FieldRole.PHONE and self._privacy.phones:
            is_number = len(digits_of(value)) >= 7 and not MASK.fullmatch(value)
            return self._phone(value) if is_number else None
        if not self._privacy.secrets:
            return None
        if role is FieldRole.SERVER_URL:
            return patterns.ORIGIN.sub(r"\1\2", value) if "://" in value else None
        start = secret_start(role, value)
        if start is None or start == len(value):
            return None
        secret = value[start:]
        return value if MASK.fullmatch(secret) else value[:start] + self._mask("secret", secret)

    def _json(
        self, text: str, outer: FieldRole = FieldRole.NONE, depth: int = 0
    ) -> tuple[str, bool]:
        """Return masked JSON, and whether no secret's name applies to what was cut off it."""
        if outer < FieldRole.SECRET and not self._hints.rules_for(text):
            return text, True
        text = self._without_tool_credentials(text)
        roots, keys = read_json(text)
        if not keys and _is_other_than_json(roots, text):
            return self._plain(text), True
        nodes = [each for root in roots for each in with_roles(root, outer)]
        changes, is_enough = [], True
        for node, role in (*nodes, *((key, FieldRole.NONE) for key in keys)):
            if node.text is None:
                is_enough = is_enough and (node.is_closed or not _names_a_secret(node, role))
                continue
            if outer is FieldRole.LABELS and node.key in self._subjects:
                role = FieldRole.SUBJECT
            if (written := self._rewritten(node, role, text, depth)) is not None:
                changes.append((node.start, node.end, written))
        return _spliced(text, sorted(changes)), is_enough

    def _rewritten(self, node: Node, role: FieldRole, source: str, depth: int) -> str | None:
        """Return what takes the place of a JSON value, or None. A masked number is a string."""
        value = node.text or ""
        if node.form == "prose":
            return self._plain(value)
        if node.form == "bare" and not value.removesuffix(".0").isdecimal():
            return None
        masked = self._value(value, role, depth + 1)
        if masked == value:
            return None
        # Letters outside ASCII, and lone surrogates, stay escapes if they came so.
        written = json.dumps(masked, ensure_ascii=source[node.start : node.end].isascii())
        written = written.encode(errors="backslashreplace").decode()
        return written if node.form == "bare" else written[1:-1]

    def _plain(self, text: str, role: FieldRole = FieldRole.NONE) -> str:
        rules = self._hints.rules_for(text)
        if not rules:
            return text
        text = self._without_tool_credentials(text)
        text = self._replaced(text, _secrets_and_cards(text, rules, role))
        if "emails" in rules:
            text = _outside_masks(patterns.EMAIL, self._email, text)
        for pattern, replace in self._own:
            text = _outside_masks(pattern, replace, text)
        if "phones" in rules:
            text = _outside_masks(patterns.PHONE, lambda found: self._phone(found[0], role), text)
        return text

    def _replaced(self, text: str, found: Iterable[_Found]) -> str:
        """Values that overlap get one mask, and what overlaps an earlier mask is left alone."""
        spans = sorted(found, key=lambda each: (each.start, -each.end, each.kind != "secret"))
        masks = [mask.span() for mask in MASK.finditer(text)] if spans else []
        merged: list[_Found] = []
        for span in spans:
            before = bisect.bisect(masks, (span.end,))
            if before and masks[before - 1][1] > span.start:
                continue
            if merged and span.start < merged[-1].end:
                merged[-1] = merged[-1]._replace(end=max(merged[-1].end, span.end))
            else:
                merged.append(span)
        changes = [
            (start, end, self._mask(kind, (digits_of if kind == "card" else str)(text[start:end])))
            for start, end, kind in merged
        ]
        return _spliced(text, changes)

    def _without_tool_credentials(self, text: str) -> str:
        if not (
            self._privacy.secrets and "server_url" in text and patterns.MCP_ADDRESS.search(text)
        ):
            return text
        return patterns.MCP_ADDRESS.sub(r"\1\2", patterns.MCP_HEADERS.sub(r"\1{}", text))

    def _email(self, found: re.Match[str]) -> str:
        """It stays an address, so that a candidate does not ask the customer for a real one."""
        address = found[0] if "@" in found[0] else unquote(found[0])
        if MASK.fullmatch(address):
            return address
        return f"{self._pseudonym('email', address.lower()) or 'someone'}@{MASKED_DOMAIN}"

    def _phone(self, number: str, role: FieldRole = FieldRole.NONE) -> str:
        """Two people's numbers can end alike, so one that identifies a person counts in full."""
        digits = digits_of(number)
        if role is FieldRole.SUBJECT:
            return self._mask("phone", "id:" + (digits if len(digits) != 10 else "1" + digits))
        return self._mask("phone", digits[-_PHONE_DIGITS:])

    def _own_mask(self, name: str) -> _Replace:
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


def _secrets_and_cards(text: str, rules: set[Hashable], outer: FieldRole) -> Iterator[_Found]:
    """Yield the secrets and card numbers in a text that is not JSON."""
    numbers = list(cards_in(text, outer)) if "cards" in rules else []
    values: list[tuple[int, int, FieldRole]] = []
    public, ids = set(), set()
    if numbers or "names" in rules or "commands" in rules:
        for node, role in fields_in(text):
            if role is FieldRole.PUBLIC:
                public.add(node.start)
            elif role is FieldRole.ID and not _is_a_speaker(node):
                ids.add((node.start, node.end))
            elif role >= FieldRole.SECRET and (
                node.form != "bare" or is_literal(node.text or "", role)
            ):
                values.append((node.start, node.end, role))
    yield from (_Found(*span, "card") for span in numbers if span not in ids)
    if "names" in rules or "commands" in rules:
        values += assigned_in(text, public)
        values += [
            (start, end, role)
            for start, end, role, is_quoted in commands.arguments_in(text)
            if is_quoted or is_literal(text[start:end], role)
        ]
        for start, end, role in values:
            offset = secret_start(role, text[start:end])
            if offset is not None and start + offset < end:
                yield _Found(start + offset, end, "secret")
    for _, pattern in patterns.SECRETS:
        if pattern in rules:
            for found in pattern.finditer(text):
                yield _Found(*found.span(found.lastindex or 0), "secret")


def _is_other_than_json(roots: Sequence[Node], text: str) -> bool:
    """A repr of a list starts as JSON does, and so does CSV whose cells are in quotes."""
    outermost = roots[0].children or []
    is_table = len(roots) == 1 and len(outermost) > 2 and outermost[0].text and "\n" in text
    return bool(is_table) or any(
        node.form == "prose" for root in roots for node, _ in with_roles(root)
    )


def _is_a_speaker(node: Node) -> bool:
    """A line of a chat, such as "Customer: 4111...", reads as YAML too."""
    return node.form == "bare" and node.key.lower() in ("user", "customer")


def _names_a_secret(container: Node, role: FieldRole) -> bool:
    labels = (label_role(each.key, each.text) for each in container.children or ())
    return role >= FieldRole.SECRET or any(label >= FieldRole.SECRET for label in labels)


def _spliced(text: str, changes: Iterable[tuple[int, int, str]]) -> str:
    pieces, position = [], 0
    for start, end, written in changes:
        pieces += [text[position:start], written]
        position = end
    return "".join(pieces) + text[position:]


def _outside_masks(pattern: re.Pattern[str] | Pattern, replace: _Replace, text: str) -> str:
    if "masked" not in text:
        return pattern.sub(replace, text)
    pieces, position = [], 0
    for mask in MASK.finditer(text):
        pieces += [pattern.sub(replace, text[position : mask.start()]), mask[0]]
        position = mask.end()
    return "".join(pieces) + pattern.sub(replace, text[position:])


# The key only makes equal values equal. No pseudonym is ever stored.
_MASKER = Masker(
    Privacy(emails=True, phones=True),
    secrets.token_hex(),
    ssn=re.compile(r"\b\d{3}-\d\d-\d{4}\b(?!-)"),
)
OF_NO_PERSON = re.compile(
    r"\b(?:support|help|info|contact|sales|billing|service|hello|no-?reply)@"
    r"|\b8(?:00|33|44|55|66|77|88)\)?[ .-](?=\d{3}[ .-]\d)",
    re.IGNORECASE,
)


def fully_masked(text: str) -> str:
    return _MASKER.text(OF_NO_PERSON.sub(" … ", text) if "@" in text or "8" in text else text)


def personal_kinds(text: str) -> list[str]:
    return sorted({kind_of(mask) for mask in MASK.findall(fully_masked(text))})
