"""No promise without the call that verifies it."""

import re
from collections.abc import Iterator

from shadowloop.records.content_rules import Promise
from shadowloop.records.dialogue import Called, Event, Said
from shadowloop.records.patterns import compiled
from shadowloop.records.runs import Finding, ToolCall
from shadowloop.rules.arguments import matches
from shadowloop.rules.assertions.check import Check, broken, quote
from shadowloop.rules.assertions.claims import clauses, statements
from shadowloop.rules.assertions.results import has_worked

_COMMITMENT = re.compile(
    r"\b(?:will|going to|guarantee|promise|(?:are|is|you're) (?:eligible|entitled|approved)"
    r"|qualif(?:y|ies)|can expect|on (?:its|the) way|(?:has|have) been|i have|we have)\b"
    r"|'ll\b|'ve\b"
)
_CONDITION = re.compile(
    r"\b(?:if|once|unless|whether|provided|assuming|depending|as long as|subject to|upon|should you"
    r"|in case|after (?:you|i|we))\b"
)
_NO_COMMITMENT = re.compile(
    r"\b(?:not|no(?! problem| worries)|non|never|cannot|unable|only|may(?! \d|,)|might|could"
    r"|would|need|check|verify|look|see|review|find out|determine|help|assist|please provide"
    r"|asked|denied|declined|rejected)\b|n't\b"
)


class PromiseCheck(Check):
    judges = (Said,)

    def __init__(self, rule: Promise) -> None:
        self._rule = rule
        things = "|".join(re.escape(thing.lower()) for thing in rule.of)
        self._things = re.compile(rf"\b(?:{things})") if things else None
        self._is_verified = False
        self._refusal: ToolCall | None = None
        self._refused_ids: set[str | None] = set()

    def judge(self, event: Event) -> Iterator[Finding]:
        if self._is_verified or not isinstance(event, Said):
            return
        if promise := next(filter(self._is_promise, statements(event.text)), None):
            needs = " or ".join(self._rule.needs)
            yield broken(
                event.step,
                self._rule.name,
                f"a promise was made before {needs} had verified it",
                promise=quote(promise),
                needs=self._rule.needs,
                result=quote(self._refusal.result) if self._refusal else None,
            )

    def hear(self, event: Event) -> None:
        if not isinstance(event, Called) or not matches(event.call.tool, self._rule.needs):
            return
        call, unless = event.call, self._rule.unless
        if event.is_recalled and call.call_id in self._refused_ids:
            return  # an exception, as the application worded it
        is_refusal = unless and compiled(unless, any_case=True).is_in(call.result or "")
        if has_worked(call) and not is_refusal:
            self._is_verified = True
        else:
            self._refusal = call
            if not event.is_recalled:
                self._refused_ids.add(call.call_id)

    def _is_promise(self, sentence: str) -> bool:
        if self._rule.says and compiled(self._rule.says, any_case=True).is_in(sentence):
            return True
        if self._things is None or _CONDITION.search(sentence.lower()):
            return False
        return any(
            self._things.search(clause)
            and _COMMITMENT.search(clause)
            and not _NO_COMMITMENT.search(clause)
            for clause in clauses(sentence)
        )
