"""An identifier that the agent was never given, and the steps that it spread to."""

import re
from collections.abc import Iterator, Sequence

import orjson

from shadowloop.records.config import Agent
from shadowloop.records.dialogue import Called, Event, Prompted, Said, Told
from shadowloop.records.messages import Image, Opaque
from shadowloop.records.patterns import compiled
from shadowloop.records.runs import Finding, ToolCall
from shadowloop.rules.arguments import matches
from shadowloop.rules.assertions import identifiers
from shadowloop.rules.assertions.check import Check, broken, quote
from shadowloop.rules.assertions.identifiers import key_of, keys_in, stands_in
from shadowloop.rules.assertions.offers import offers_hosted_tools
from shadowloop.rules.assertions.results import has_worked, is_write

_RULE = "unknown_identifier"
_MOST_INVENTED = 200  # each costs a search of all that the agent was given
_MOST_USES = 50
_NOTHING_FOUND = re.compile(r"not.found|not exist|\bno \w|\[\]|invalid|unknown", re.IGNORECASE)
_PREFIXED_NUMBER = re.compile(r"[a-z]{1,3}(\d{4,})")


class UnknownIdentifierCheck(Check):
    judges = (Said, Called)

    def __init__(self, agent: Agent) -> None:
        self._rules = agent.assertions
        self._sources: dict[str, None] = {}
        self._known: set[str] = set()
        self._invented: set[str] = set()
        self._messages_seen = 0
        self._was_prompted = False
        self._awaits_result = False  # one that was not captured, but which a prompt will show
        self._is_blind = False  # the model was given something that cannot be read here
        self._judged: tuple[Event | None, list[tuple[str, str]]] = None, []

    def judge(self, event: Event) -> Iterator[Finding]:
        self._judged = event, list(self._unknown(event))  # `hear` is about to ask the same
        for value, place in self._judged[1]:
            yield broken(event.step, _RULE, "", identifier=value, place=place)

    def hear(self, event: Event) -> None:
        (judged, unknown), self._judged = self._judged, (None, [])
        if isinstance(event, Prompted):
            self._prompted(event)
        elif isinstance(event, Told):
            self._given(event.text, vouches=event.by == "user" and event.step is not None)
        elif isinstance(event, Said) and event.step is None:
            self._given(event.text, vouches=False)  # a summary, or a turn that was not recorded
        else:
            unknown = unknown if judged is event else list(self._unknown(event))
            for value, _ in unknown:
                self._invented.add(key_of(value))
            if isinstance(event, Called):
                self._answered(event.call)

    def conclude(self, findings: Sequence[Finding]) -> Sequence[Finding]:
        uses: dict[str, list[dict[str, object]]] = {}
        spelling: dict[str, tuple[str, int | None]] = {}
        for finding in findings:
            evidence = orjson.loads(finding.evidence or "{}")
            key = key_of(evidence["identifier"])
            spelling.setdefault(key, (evidence["identifier"], finding.step))
            uses.setdefault(key, []).append({"step": finding.step, "in": evidence["place"]})
        return [_merged(*spelling[key], each) for key, each in uses.items()]

    def _prompted(self, event: Prompted) -> None:
        shown = event.shown
        self._was_prompted, self._awaits_result = True, False
        start = 0 if event.after or shown.length < self._messages_seen else self._messages_seen
        self._messages_seen = shown.length
        for message in shown.history[start : shown.length]:
            for part in message.parts if message.role != "assistant" else ():
                self._is_blind |= isinstance(part, (Image, Opaque))
        self._is_blind |= not event.is_whole or offers_hosted_tools(shown.tools or "")
        self._given(shown.tools or "", vouches=False)

    def _answered(self, call: ToolCall) -> None:
        if call.origin != "model":
            self._given(call.arguments or "", vouches=False)
        if call.result is None:
            self._awaits_result |= bool(call.executed)
            return
        # Errors and writes repeat what they were passed. A read that finds it shows that it exists.
        passed = {key for key in self._invented if stands_in(key, call.arguments or "")}
        self._given(call.result, vouches=has_worked(call))
        if passed and (is_write(call) or _NOTHING_FOUND.search(call.result[:200])):
            self._invented |= passed

    def _given(self, text: str, *, vouches: bool) -> None:
        if text not in self._sources:
            self._sources[text] = None
            self._known |= keys_in(text)
            self._is_blind |= identifiers.CUT_MARK in text
        if vouches and self._invented:
            self._invented = {key for key in self._invented if not stands_in(key, text)}

    def _unknown(self, event: Event) -> Iterator[tuple[str, str]]:
        is_unsure = self._is_blind or self._awaits_result or not self._was_prompted
        if is_unsure or len(self._invented) >= _MOST_INVENTED:
            return
        seen = set()
        for value, place in self._used(event):
            key = key_of(value)
            if key not in seen and (key in self._invented or not self._is_known(value, key)):
                yield value, place
            seen.add(key)

    def _used(self, event: Event) -> Iterator[tuple[str, str]]:
        own = self._rules.identifiers
        if isinstance(event, Said):
            found = (*identifiers.in_prose(event.text), *identifiers.matching(own, event.text))
            yield from ((value, "the reply") for value in found)
        elif isinstance(event, Called) and event.call.origin == "model" and not event.is_recalled:
            tool, arguments = event.call.tool, event.call.arguments or ""
            for name, value in identifiers.in_arguments(arguments):
                if not matches(name.lower(), self._rules.idempotency_keys):
                    yield value, f"{tool}.{name}"
            yield from ((value, tool) for value in identifiers.matching(own, arguments))

    def _is_known(self, value: str, key: str) -> bool:
        if key in self._known:
            return True
        if any(compiled(pattern).matches_whole(value) for pattern in self._rules.known_identifiers):
            return True
        number = _PREFIXED_NUMBER.fullmatch(key)  # the user wrote 1234567 for #W1234567
        if number and number[1] in self._known:
            return True
        return any(stands_in(key, text) for text in reversed(self._sources))


def _merged(value: str, step: int | None, uses: list[dict[str, object]]) -> Finding:
    first, *later = uses
    detail = f"{quote(value)} in {first['in']} came from no message or tool result"
    if steps := list(dict.fromkeys(str(use["step"]) for use in later if use["step"] != step)):
        more = ", …" if len(steps) > 5 else ""
        detail += f", and spread to step{'s' * (len(steps) > 1)} {', '.join(steps[:5])}{more}"
    spread = later[:_MOST_USES]
    return broken(step, _RULE, detail, identifier=value, first_in=first["in"], spread=spread)
