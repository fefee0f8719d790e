"""Extraction of identifiers from text, and the `unknown_identifier` assertion.

An identifier is a value such as an order number, a booking code or an e-mail address. Its key is
the form in which all of its spellings are equal.
"""

import itertools
import re
from collections.abc import Iterator, Sequence

import orjson

from shadowloop.formats.values import CUT_MARK, leaves
from shadowloop.records.events import (
    AssistantMessage,
    Event,
    InputMessage,
    PromptEvent,
    ToolCallEvent,
)
from shadowloop.records.messages import Image, Opaque
from shadowloop.records.privacy import MASK
from shadowloop.records.runs import Finding, ToolCall
from shadowloop.records.settings import compiled
from shadowloop.rules.assertions.base import Assertion, quote, violation
from shadowloop.rules.cache import cache_by_text
from shadowloop.rules.comparison.arguments import matches, name_words
from shadowloop.rules.masking.patterns import EMAIL, card_shaped
from shadowloop.rules.tool_calls import has_worked, is_write
from shadowloop.server.checks.bad_arguments import offers_hosted_tools
from shadowloop.server.config.root import AgentConfig

_RULE = "unknown_identifier"
# Each invented identifier costs a search of all the agent's inputs.
_MAX_INVENTED = 200
_MAX_USES = 50
_NOTHING_FOUND = re.compile(r"not.found|not exist|\bno \w|\[\]|invalid|unknown", re.IGNORECASE)
_PREFIXED_NUMBER = re.compile(r"[a-z]{1,3}(\d{4,})")
_WITH_A_WORD = re.compile(r"(.*\d)(?:[_-][a-z]{3,})+")  # As in "W1234567-related".
_NAMES_A_SECRET = re.compile(
    r"\b(?:pass(?:word|code|phrase)|pin|otp|token|secret|(?:api|access|license|licence) key"
    r"|(?:security|verification|access|login|one.time|auth\w*|2fa) code)s?\b",
    re.IGNORECASE,
)

_MAX_IDENTIFIERS_PER_TEXT = 200

_SEPARATORS = re.compile(r"[\W_]+")
_ESCAPE = re.compile(r"\\(?:[nrt]|u[0-9a-fA-F]{4})")
_TOKEN = re.compile(r"(?<![\w-])[A-Za-z_-]*+\d[\w-]*+", re.ASCII)
_NOT_PROSE = re.compile(r"```.*?(?:```|\Z)|https?://\S+", re.DOTALL)
# A word is an identifier if it matches this pattern and not the next one.
_IDENTIFIER_SHAPE = re.compile(
    r"(?=.*[A-Za-z])(?=(?:\D*\d){4}).{5,}"  # W1234567, card_7815826
    r"|(?=.{6})(?:[A-Z]+\d+[A-Z]|\d+[A-Z]+\d|[A-Z]{2,}-?\d{3})[A-Z\d]*"  # ZFA04Y, HAT170
    r"|(?!\d+000$)\d{7,}"
)
_OTHER_SHAPE = re.compile(
    r"\d{4}-\d\d-\d\d.*|(?:19|20)\d\d[01]\d[0-3]\d(?:t\d+z?)?|\d+x\d+\w*"
    r"|(?:\d\d?-?)?[a-z]{1,9}\d?-?(?:\d\d?-)?(?:19|20)\d\d"  # 15-May-2024, mid-2024, FY2024
    r"|\d+(?:-\d+)?-?(?-i:[a-z]+|[A-Za-z]{1,3})(?:-[a-z]+)*"  # 5000mAh, 1000-piece
    r"|\d\d?(?:[ap]m)?(?:-to)?-\d\d?[ap]m|\d{1,2}h\d\dm?(?:in)?"  # 10am-11am, 12h30m
    r"|(?:[a-z]{2,}_){4}.*"  # A phrase: flights_from_JFK_on_2024-05-20
    r"|(?:iso|iec|rfc|cve|sha|aes|rsa|pep|ieee|utf|gpt|usd|eur|gbp)-?\d.*",
    re.IGNORECASE,
)
_EXAMPLE = re.compile(
    r"\b(?:e\.g|example|for instance|such as|like(?<!would like)(?<!d like)|format|something)\b",
    re.IGNORECASE,
)
_EXAMPLE_CONTEXT_CHARS = 60
_AMOUNT_BEFORE = re.compile(r"(?:[$€£¥]|\d[.,])\Z")
_AMOUNT_AFTER = re.compile(r"[.,]\d")
_NUMBERED = re.compile(r"(?:#|\b(?:number|id|code|reference)(?: is)?:? \**)\Z", re.IGNORECASE)
_ABSENT = ("null", "none", "undefined", "unknown")
_ID_WORDS = ("id", "ids", "uuid", "sku", "ref", "reference", "number", "numbers")


class UnknownIdentifierAssertion(Assertion):
    """Finds identifiers that the agent used although no message or tool result held them.

    It stays silent once the model has had an input that cannot be read here, such as an image.
    """

    event_types = (AssistantMessage, ToolCallEvent)

    def __init__(self, agent: AgentConfig) -> None:
        self._rules = agent.assertions
        self._sources: dict[str, None] = {}
        self._known: set[str] = set()
        self._invented: set[str] = set()
        self._message_count = 0
        self._was_prompted = False
        self._awaits_result = False  # A result was not captured, but a prompt will show it.
        self._has_unreadable_input = False
        self._has_masked_secret = False
        self._last_evaluated: tuple[Event | None, list[tuple[str, str]]] = None, []

    def evaluate(self, event: Event) -> Iterator[Finding]:
        self._last_evaluated = (
            event,
            list(self._unknown_identifiers(event)),
        )  # `observe` reuses this.
        for value, place in self._last_evaluated[1]:
            yield violation(event.step, _RULE, "", identifier=value, place=place)

    def observe(self, event: Event) -> None:
        (evaluated, unknown), self._last_evaluated = self._last_evaluated, (None, [])
        if isinstance(event, PromptEvent):
            self._observe_prompt(event)
        elif isinstance(event, InputMessage):
            self._add_source(event.text, trusted=event.by == "user" and event.step is not None)
        elif isinstance(event, AssistantMessage) and event.step is None:
            self._add_source(event.text, trusted=False)  # A summary or an unrecorded turn.
        else:
            unknown = unknown if evaluated is event else list(self._unknown_identifiers(event))
            for value, _ in unknown:
                self._invented.add(identifier_key(value))
            if isinstance(event, ToolCallEvent):
                self._observe_call(event.call)

    def finalize(self, findings: Sequence[Finding]) -> Sequence[Finding]:
        """Merge the uses of each identifier into one finding."""
        uses: dict[str, list[dict[str, object]]] = {}
        spelling: dict[str, tuple[str, int | None]] = {}
        for finding in findings:
            evidence = orjson.loads(finding.evidence or "{}")
            key = identifier_key(evidence["identifier"])
            spelling.setdefault(key, (evidence["identifier"], finding.step))
            uses.setdefault(key, []).append({"step": finding.step, "in": evidence["place"]})
        return [_merged_finding(*spelling[key], key_uses) for key, key_uses in uses.items()]

    def _observe_prompt(self, event: PromptEvent) -> None:
        prompt = event.prompt
        self._was_prompted, self._awaits_result = True, False
        start = 0 if event.after or prompt.length < self._message_count else self._message_count
        self._message_count = prompt.length
        for message in prompt.history[start : prompt.length]:
            for part in message.parts if message.role != "assistant" else ():
                self._has_unreadable_input |= isinstance(part, (Image, Opaque))
        self._has_unreadable_input |= not event.is_whole or offers_hosted_tools(prompt.tools or "")
        self._has_unreadable_input |= prompt.has_gap
        self._add_source(prompt.tools or "", trusted=False)

    def _observe_call(self, call: ToolCall) -> None:
        if call.origin != "model":
            self._add_source(call.arguments or "", trusted=False)
        if call.result is None:
            self._awaits_result |= bool(call.executed)
            return
        # Errors and writes repeat what they were passed. A read that finds it shows that it exists.
        passed = {key for key in self._invented if contains_identifier(key, call.arguments or "")}
        self._add_source(call.result, trusted=has_worked(call))
        if passed and (is_write(call) or _NOTHING_FOUND.search(call.result[:200])):
            self._invented |= passed

    def _add_source(self, text: str, *, trusted: bool) -> None:
        """Add a text to the sources.

        If it is `trusted`, identifiers in it stop counting as invented.
        """
        if text not in self._sources:
            self._sources[text] = None
            self._known |= identifier_keys(text)
            self._has_unreadable_input |= CUT_MARK in text
            self._has_masked_secret |= "[masked:secret" in text
        if trusted and self._invented:
            self._invented = {key for key in self._invented if not contains_identifier(key, text)}

    def _unknown_identifiers(self, event: Event) -> Iterator[tuple[str, str]]:
        """Yield each identifier in an event that has no source, and where it was used."""
        is_unsure = self._has_unreadable_input or self._awaits_result or not self._was_prompted
        if is_unsure or len(self._invented) >= _MAX_INVENTED:
            return
        checked = set()
        for value, place in self._used_identifiers(event):
            key = identifier_key(value)
            if key not in checked and (
                key in self._invented
                or not self._is_known(value, key, is_prose=isinstance(event, AssistantMessage))
            ):
                yield value, place
            checked.add(key)

    def _used_identifiers(self, event: Event) -> Iterator[tuple[str, str]]:
        patterns = self._rules.identifiers
        if isinstance(event, AssistantMessage):
            # The words around a secret decide its mask, so a reply may show what its source hides.
            if self._has_masked_secret and _NAMES_A_SECRET.search(event.text):
                return
            found = (*identifiers_in_prose(event.text), *pattern_matches(patterns, event.text))
            yield from ((value, "the reply") for value in found)
        elif (
            isinstance(event, ToolCallEvent)
            and event.call.origin == "model"
            and not event.is_recalled
        ):
            tool, arguments = event.call.tool, event.call.arguments or ""
            for name, value in identifiers_in_arguments(arguments):
                if not matches(name.lower(), self._rules.idempotency_keys):
                    yield value, f"{tool}.{name}"
            yield from ((value, tool) for value in pattern_matches(patterns, arguments))

    def _is_known(self, value: str, key: str, *, is_prose: bool) -> bool:
        if key in self._known:
            return True
        if any(compiled(pattern).matches_whole(value) for pattern in self._rules.known_identifiers):
            return True
        number = _PREFIXED_NUMBER.fullmatch(key)  # The user may write 1234567 for #W1234567.
        if number and number[1] in self._known:
            return True
        compound = _WITH_A_WORD.fullmatch(value)
        if is_prose and compound and identifier_key(compound[1]) in self._known:
            return True
        return any(contains_identifier(key, text) for text in reversed(self._sources))


def identifier_key(value: str) -> str:
    """Return an identifier without letter case and separators, so that its spellings are equal."""
    folded = value.casefold()
    return folded if folded.isalnum() else _SEPARATORS.sub("", folded)


@cache_by_text
def identifier_keys(text: str) -> frozenset[str]:
    """Return the key of every word in a text that holds a digit, and the keys of its parts.

    Short keys are left out, because they would match by chance.
    """
    if "\\" in text:
        text = _ESCAPE.sub(" ", text)
    words = set(_TOKEN.findall(text.lower()))
    for word in [word for word in words if not word.isalnum()]:
        parts = word.replace("_", "-").split("-")
        words.remove(word)
        words.update(part for part in parts if not part.isalpha())
        words.add("".join(parts))
    return frozenset(word for word in words if len(word) > 3)


def contains_identifier(key: str, text: str) -> bool:
    """Return whether a text holds an identifier, however it is spaced.

    A piece of a longer number does not count. This is slower than `identifier_keys`.
    """
    if key not in _without_separators(text):
        return False
    spaced = r"[\W_]{0,3}".join(map(re.escape, key))
    before, after = (r"(?<!\d)" if key[0].isdigit() else ""), r"(?!\d)" * key[-1].isdigit()
    return re.search(before + spaced + after, _ESCAPE.sub(" ", text).casefold()) is not None


@cache_by_text
def identifiers_in_prose(text: str) -> tuple[str, ...]:
    """Return the identifiers in prose.

    Dates, amounts, measures, masks, code and examples of a format are not identifiers.
    """
    text = _NOT_PROSE.sub(" ", MASK.sub(" ", text))
    found: dict[str, None] = {}
    if "@" in text:
        addresses = EMAIL.finditer(text)
        found = {email[0]: None for email in addresses if not is_example(text, email.start())}
        text = EMAIL.sub(" ", text)
    for token in _TOKEN.finditer(text):
        word, start = token[0].strip("_-"), token.start()
        if not 5 <= len(word) <= 80 or word in found or _may_be_masked_elsewhere(word):
            continue
        if "_" in word and text.startswith('":', token.end()):
            continue  # The agent names the fields of a reply in JSON.
        before = text[max(0, start - 20) : start]
        is_numbered = word.isdigit() and _NUMBERED.search(before)
        if not is_numbered and (
            not _IDENTIFIER_SHAPE.fullmatch(word) or _OTHER_SHAPE.fullmatch(word)
        ):
            continue
        is_amount = _AMOUNT_BEFORE.search(before) or _AMOUNT_AFTER.match(text, token.end())
        if not is_amount and not is_example(text, start):
            found[word] = None
    return tuple(found)[:_MAX_IDENTIFIERS_PER_TEXT]


@cache_by_text
def identifiers_in_arguments(arguments: str) -> tuple[tuple[str, str], ...]:
    """Return the identifiers in a call's arguments, each after the name of its argument.

    An argument that is named like an id holds one, whatever the shape of its value.
    """
    found: list[tuple[str, str]] = []
    for name, value in leaves(arguments):
        words, text = name_words(name), str(value)
        is_named = bool(words) and words[-1] in _ID_WORDS and "phone" not in words
        if text.lower() in _ABSENT or CUT_MARK in text or _may_be_masked_elsewhere(text):
            continue
        if is_named and 4 <= len(identifier_key(text)) <= 80 and not MASK.search(text):
            found.append((name, text))
        elif isinstance(value, str):
            found += ((name, identifier) for identifier in identifiers_in_prose(value))
    return tuple(found[:_MAX_IDENTIFIERS_PER_TEXT])


def pattern_matches(patterns: Sequence[str], text: str) -> list[str]:
    """Return the matches of the user's patterns: the first group, or else the whole match."""
    found = (match for pattern in patterns for match in compiled(pattern).matches(text))
    values = (match[1 if match.lastindex else 0] for match in found)
    usable = (value for value in values if value and 0 < len(identifier_key(value)) <= 200)
    return list(itertools.islice(usable, _MAX_IDENTIFIERS_PER_TEXT))


def _merged_finding(value: str, step: int | None, uses: list[dict[str, object]]) -> Finding:
    first, *later = uses
    detail = f"{quote(value)} in {first['in']} came from no message or tool result"
    if steps := list(dict.fromkeys(str(use["step"]) for use in later if use["step"] != step)):
        more = ", …" if len(steps) > 5 else ""
        detail += f", and spread to step{'s' * (len(steps) > 1)} {', '.join(steps[:5])}{more}"
    spread = later[:_MAX_USES]
    return violation(step, _RULE, detail, identifier=value, first_in=first["in"], spread=spread)


@cache_by_text
def _without_separators(text: str) -> str:
    return identifier_key(_ESCAPE.sub(" ", text))


def _may_be_masked_elsewhere(value: str) -> bool:
    """Return whether an id looks like a card number, so that its source may have been masked."""
    return 14 <= len(value) <= 19 and any(card_shaped(value))


def is_example(text: str, position: int) -> bool:
    """Return whether the value at this position is given as an example of a format."""
    before = text[max(0, position - _EXAMPLE_CONTEXT_CHARS) : position].rpartition("\n")[2]
    return _EXAMPLE.search(re.split(r"(?<!e\.g)[.!?] ", before)[-1]) is not None
