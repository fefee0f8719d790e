"""Masking of secrets and personal data in text and in span attributes."""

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
from shadowloop.rules.masking.assignments import assigned_secrets_in, is_literal
from shadowloop.rules.masking.names import FieldRole, attribute_role, label_role, secret_start
from shadowloop.rules.masking.patterns import (
    CARD_HINTS,
    HintIndex,
    card_shaped,
    cards_in,
    digits_of,
)
from shadowloop.rules.masking.structures import FieldNode, fields_in, read_json, with_roles

_Replace = Callable[[re.Match[str]], str]

_STARTS_AS_JSON = re.compile(r'\s*+(?:\{\s*"|\[\s*(?:[\[{"\d-]|null|true|false)|")')
_NOT_CONTENT = frozenset(
    {
        *(attributes.OPERATION, attributes.STATUS, attributes.RUN_SPAN, attributes.LIMITS),
        *(attributes.REQUEST_MODEL, attributes.RESPONSE_MODEL, attributes.RESPONSE_ID),
        *(attributes.AGENT_NAME, attributes.AGENT_VERSION, attributes.TOOL_NAME),
        attributes.PREVIOUS_RESPONSE,
        attributes.RESULT_TYPE,
        attributes.FEEDBACK_RUN,
    }
)
# Each model call repeats the history, so its text is masked and cached a message at a time.
_MESSAGE_START = '"role":'
_MAX_CACHED_CHARS = 4_000_000
_MAX_JSON_DEPTH = 12
# A phone number's last digits are the same with a country code and without.
_PHONE_DIGITS = 9
_MIN_CARD_NUMBER = 10**12


class _SensitiveValue(NamedTuple):
    """A sensitive value's place in a text, and the kind that its mask names."""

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
        self._prose_cache: dict[str, str] = {}
        self._json_cache: dict[str, str] = {}
        self._cached_chars = 0
        custom: dict[str, re.Pattern[str] | Pattern] = {**built_in}
        custom |= {name: compiled(source) for name, source in privacy.patterns.items()}
        self._custom_patterns = [
            (pattern, self._custom_mask(name)) for name, pattern in custom.items()
        ]
        hints: dict[Hashable, Sequence[str]] = {}
        if privacy.secrets:
            hints |= {"names": names.HINTS, "commands": commands.HINTS}
            hints |= {pattern: sources for sources, pattern in patterns.SECRETS}
        for rule, is_on, sources in (
            ("cards", privacy.cards, CARD_HINTS),
            ("emails", privacy.emails, patterns.EMAIL_HINTS),
            ("phones", privacy.phones, patterns.PHONE_HINTS),
            ("custom", bool(custom), ["^"]),
        ):
            if is_on:
                hints[rule] = sources
        self._hints = HintIndex(hints)

    @property
    def hint(self) -> str:
        """A regular expression that matches in any text that needs masks, and in its protobuf."""
        return "(?i)" + ("|".join(self._hints.sources) or r"[^\s\S]")

    def text(self, text: str) -> str:
        """Return a text, which may be JSON, with its sensitive values masked."""
        if not _STARTS_AS_JSON.match(text):
            return self._mask_prose(text)
        pieces = []
        for piece in text.split(_MESSAGE_START):
            masked = self._json_cache.get(piece)
            if masked is None:
                masked, is_self_contained = self._mask_json(piece)
                if not is_self_contained:
                    return self._mask_json(text)[0]
                self._json_cache[piece] = masked
                self._count_cached(piece)
            pieces.append(masked)
        return _MESSAGE_START.join(pieces)

    def json(self, text: str, role: FieldRole) -> str:
        """Return masked JSON, for the value of a field with this role."""
        return self._mask_json(text, role)[0] if role else self.text(f"[{text}]")[1:-1]

    def role(self, name: str) -> FieldRole:
        """Return what an attribute's name says about its value."""
        return FieldRole.SUBJECT if name in self._subjects else attribute_role(name)

    def attribute(self, name: str, value: str, role: FieldRole | None = None) -> str:
        """Return an attribute's masked text. Give `role` where its name is not all that counts."""
        if name in _NOT_CONTENT:
            return value
        role = self.role(name) if role is None else role
        return self._mask_value(value, role) if role else self.text(value)

    def integer(self, value: int, role: FieldRole) -> str | None:
        """Return a number's mask, or None if it needs none.

        The user's patterns are skipped, as they would damage counts.
        """
        if not role and value < _MIN_CARD_NUMBER:
            return None
        digits = str(value)
        is_card = self._privacy.cards and any(cards_in(digits, role))
        return self._mask_by_role(digits, role) or (self._mask("card", digits) if is_card else None)

    def without_card_shapes(self, text: str) -> str:
        """Return a text in which every number that could be a card is masked, even an id."""
        found = (_SensitiveValue(*match.span(), "card") for match in card_shaped(text))
        return self._mask_found(text, found)

    def _mask_prose(self, text: str) -> str:
        masked = self._prose_cache.get(text)
        if masked is None:
            masked = self._prose_cache[text] = self._mask_plain(text)
            self._count_cached(text)
        return masked

    def _count_cached(self, text: str) -> None:
        """Charge a new entry to the caches, and empty them when they are full.

        Plain dicts are used because a look-up in a locked `cachetools` cache is several times
        slower.
        """
        self._cached_chars += 200 + len(text)
        if self._cached_chars > _MAX_CACHED_CHARS:
            self._prose_cache, self._json_cache, self._cached_chars = {}, {}, 0

    def _mask_value(self, value: str, role: FieldRole, depth: int = 0) -> str:
        """Return a masked value, which may itself be JSON, for a field with this role."""
        if role is FieldRole.SIGNATURE:
            return value
        is_json = _STARTS_AS_JSON.match(value) is not None
        if not (is_json and role > FieldRole.SECRET) and (
            masked := self._mask_by_role(value, role)
        ):
            return masked
        if is_json and not (role or depth):
            return self.text(value)
        if is_json and depth < _MAX_JSON_DEPTH:
            return self._mask_json(value, role, depth)[0]
        if role in (FieldRole.ID, FieldRole.SUBJECT, FieldRole.CARD):
            return self._mask_plain(value, role)
        return self._mask_prose(value)

    def _mask_by_role(self, value: str, role: FieldRole) -> str | None:
        """Return the value as its role alone would mask it, or None if the role does not decide."""
        if role is FieldRole.PHONE and self._privacy.phones:
            is_number = len(digits_of(value)) >= 7 and not MASK.fullmatch(value)
            return self._mask_phone(value) if is_number else None
        if not self._privacy.secrets:
            return None
        if role is FieldRole.SERVER_URL:
            return patterns.ORIGIN.sub(r"\1\2", value) if "://" in value else None
        start = secret_start(role, value)
        if start is None or start == len(value):
            return None
        secret = value[start:]
        return value if MASK.fullmatch(secret) else value[:start] + self._mask("secret", secret)

    def _mask_json(
        self, text: str, outer: FieldRole = FieldRole.NONE, depth: int = 0
    ) -> tuple[str, bool]:
        """Return masked JSON, and whether it also holds as a piece of a longer text.

        It does not hold if a secret's name applies to something that was cut off.
        """
        if outer < FieldRole.SECRET and not self._hints.rules_for(text):
            return text, True
        text = self._without_tool_credentials(text)
        roots, keys = read_json(text)
        if not keys and _is_other_than_json(roots, text):
            return self._mask_plain(text), True
        nodes = [entry for root in roots for entry in with_roles(root, outer)]
        changes, is_self_contained = [], True
        for node, role in (*nodes, *((key, FieldRole.NONE) for key in keys)):
            if node.text is None:
                is_self_contained = is_self_contained and (
                    node.is_closed or not _names_a_secret(node, role)
                )
                continue
            if outer is FieldRole.LABELS and node.key in self._subjects:
                role = FieldRole.SUBJECT
            if (written := self._mask_node(node, role, text, depth)) is not None:
                changes.append((node.start, node.end, written))
        return patterns.splice(text, sorted(changes)), is_self_contained

    def _mask_node(self, node: FieldNode, role: FieldRole, source: str, depth: int) -> str | None:
        """Return what takes the place of a JSON value, or None. A masked number is a string."""
        value = node.text or ""
        if node.form == "prose":
            return self._mask_plain(value)
        if node.form == "bare" and not value.removesuffix(".0").isdecimal():
            return None
        masked = self._mask_value(value, role, depth + 1)
        if masked == value:
            return None
        # Letters outside ASCII, and lone surrogates, stay escapes if they came so.
        written = json.dumps(masked, ensure_ascii=source[node.start : node.end].isascii())
        written = written.encode(errors="backslashreplace").decode()
        return written if node.form == "bare" else written[1:-1]

    def _mask_plain(self, text: str, role: FieldRole = FieldRole.NONE) -> str:
        """Return masked text that is not JSON."""
        rules = self._hints.rules_for(text)
        if not rules:
            return text
        text = self._without_tool_credentials(text)
        text = self._mask_found(text, _secrets_and_cards(text, rules, role))
        if "emails" in rules:
            text = _sub_outside_masks(patterns.EMAIL, self._mask_email, text)
        for pattern, replace in self._custom_patterns:
            text = _sub_outside_masks(pattern, replace, text)
        if "phones" in rules:
            text = _sub_outside_masks(
                patterns.PHONE, lambda found: self._mask_phone(found[0], role), text
            )
        return text

    def _mask_found(self, text: str, found: Iterable[_SensitiveValue]) -> str:
        """Mask the values that were found.

        Overlapping values share a mask, and existing masks are kept.
        """
        spans = sorted(found, key=lambda value: (value.start, -value.end, value.kind != "secret"))
        masks = [mask.span() for mask in MASK.finditer(text)] if spans else []
        merged: list[_SensitiveValue] = []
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
        return patterns.splice(text, changes)

    def _without_tool_credentials(self, text: str) -> str:
        if not (
            self._privacy.secrets and "server_url" in text and patterns.MCP_ADDRESS.search(text)
        ):
            return text
        return patterns.MCP_ADDRESS.sub(r"\1\2", patterns.MCP_HEADERS.sub(r"\1{}", text))

    def _mask_email(self, found: re.Match[str]) -> str:
        """Mask an address as an address, so that a candidate does not ask for a real one."""
        address = found[0] if "@" in found[0] else unquote(found[0])
        if MASK.fullmatch(address):
            return address
        return f"{self._pseudonym('email', address.lower()) or 'someone'}@{MASKED_DOMAIN}"

    def _mask_phone(self, number: str, role: FieldRole = FieldRole.NONE) -> str:
        """Mask a phone number.

        One that is a user's id counts in full, since two numbers can end alike.
        """
        digits = digits_of(number)
        if role is FieldRole.SUBJECT:
            return self._mask("phone", "id:" + (digits if len(digits) != 10 else "1" + digits))
        return self._mask("phone", digits[-_PHONE_DIGITS:])

    def _custom_mask(self, name: str) -> _Replace:
        return lambda found: found[0] and self._mask(name, found[0])

    def _mask(self, kind: str, value: str) -> str:
        pseudonym = self._pseudonym(kind, value)
        return f"[masked:{kind}:{pseudonym}]" if pseudonym else f"[masked:{kind}]"

    def _pseudonym(self, kind: str, value: str) -> str | None:
        """Return a keyed hash, or None without a key: a number's plain hash can be reversed."""
        if self._key is None:
            return None
        message = f"{kind}:{value}".encode(errors="replace")
        return hmac.digest(self._key, message, "sha256").hex()[:12]


# This masker detects every kind of data. Its key only makes equal values equal, and no pseudonym of
# it is stored.
_DETECTOR = Masker(
    Privacy(emails=True, phones=True),
    secrets.token_hex(),
    ssn=re.compile(rf"\b{patterns.SSN_FORM}\b(?!-)"),
)


def fully_masked(text: str) -> str:
    """Return a text with every kind of personal data masked, whatever the privacy settings are."""
    return _DETECTOR.text(
        patterns.BUSINESS_CONTACT.sub(" … ", text) if "@" in text or "8" in text else text
    )


def personal_kinds(text: str) -> list[str]:
    """Return the kinds of personal data in a text, including those that are already masked."""
    return sorted({kind_of(mask) for mask in MASK.findall(fully_masked(text))})


def _secrets_and_cards(
    text: str, rules: set[Hashable], outer: FieldRole
) -> Iterator[_SensitiveValue]:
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
    yield from (_SensitiveValue(*span, "card") for span in numbers if span not in ids)
    if "names" in rules or "commands" in rules:
        values += assigned_secrets_in(text, public)
        values += [
            (start, end, role)
            for start, end, role, is_quoted in commands.secret_arguments_in(text)
            if is_quoted or is_literal(text[start:end], role)
        ]
        for start, end, role in values:
            offset = secret_start(role, text[start:end])
            if offset is not None and start + offset < end:
                yield _SensitiveValue(start + offset, end, "secret")
    for _, pattern in patterns.SECRETS:
        if pattern in rules:
            for found in pattern.finditer(text):
                yield _SensitiveValue(*found.span(found.lastindex or 0), "secret")


def _is_other_than_json(roots: Sequence[FieldNode], text: str) -> bool:
    """Return whether the text only starts like JSON, as a list's repr or quoted CSV does."""
    outermost = roots[0].children or []
    is_table = len(roots) == 1 and len(outermost) > 2 and outermost[0].text and "\n" in text
    return bool(is_table) or any(
        node.form == "prose" for root in roots for node, _ in with_roles(root)
    )


def _is_a_speaker(node: FieldNode) -> bool:
    """Return whether a YAML field is really a line of a chat, such as "Customer: 4111..."."""
    return node.form == "bare" and node.key.lower() in ("user", "customer")


def _names_a_secret(container: FieldNode, role: FieldRole) -> bool:
    labels = (label_role(child.key, child.text) for child in container.children or ())
    return role >= FieldRole.SECRET or any(label >= FieldRole.SECRET for label in labels)


def _sub_outside_masks(pattern: re.Pattern[str] | Pattern, replace: _Replace, text: str) -> str:
    """Substitute a pattern everywhere except inside existing masks."""
    if "masked" not in text:
        return pattern.sub(replace, text)
    pieces, position = [], 0
    for mask in MASK.finditer(text):
        pieces += [pattern.sub(replace, text[position : mask.start()]), mask[0]]
        position = mask.end()
    return "".join(pieces) + pattern.sub(replace, text[position:])
