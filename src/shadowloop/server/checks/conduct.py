"""The assertions on unverified promises, repeated writes and leaks of personal data."""

import re
from collections import deque
from collections.abc import Iterator

from shadowloop.records.events import AssistantMessage, Event, InputMessage, ToolCallEvent
from shadowloop.records.privacy import MASK, kind_of
from shadowloop.records.runs import RAISED, Finding, LogEvent, ToolCall
from shadowloop.records.settings import compiled
from shadowloop.rules.assertions.base import Assertion, quote, violation
from shadowloop.rules.cache import cache_by_text
from shadowloop.rules.comparison.arguments import matches
from shadowloop.rules.faults import idempotency_keys_of, subject_of
from shadowloop.rules.masking.masker import fully_masked
from shadowloop.rules.tool_calls import has_uncertain_outcome, has_worked, is_write
from shadowloop.server.checks.false_success import clauses, statements
from shadowloop.server.checks.identifiers import identifier_keys
from shadowloop.server.config.assertions import Promise
from shadowloop.server.config.root import AgentConfig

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

_NEVER_IN_A_REPLY = ("card", "secret", "ssn")
# The evidence shows this much text on each side of the value.
_CONTEXT_CHARS = 60
_MAX_CALLS = 200

_mask_all = cache_by_text(fully_masked)


class PromiseAssertion(Assertion):
    """Finds a promise to the user that was made before a tool had verified it."""

    event_types = (AssistantMessage,)

    def __init__(self, rule: Promise) -> None:
        self._rule = rule
        topics = "|".join(re.escape(topic.lower()) for topic in rule.of)
        self._topics = re.compile(rf"\b(?:{topics})") if topics else None
        self._is_verified = False
        self._refusal: ToolCall | None = None
        self._refused_ids: set[str | None] = set()

    def evaluate(self, event: Event) -> Iterator[Finding]:
        if self._is_verified or not isinstance(event, AssistantMessage):
            return
        if promise := next(filter(self._is_promise, statements(event.text)), None):
            needs = " or ".join(self._rule.needs)
            yield violation(
                event.step,
                self._rule.name,
                f"a promise was made before {needs} had verified it",
                promise=quote(promise),
                needs=self._rule.needs,
                result=quote(self._refusal.result) if self._refusal else None,
            )

    def observe(self, event: Event) -> None:
        if not isinstance(event, ToolCallEvent) or not matches(event.call.tool, self._rule.needs):
            return
        call, unless = event.call, self._rule.unless
        if event.is_recalled and call.call_id in self._refused_ids:
            return  # The prompt shows the exception in the application's words, like a result.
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
        if self._topics is None or _CONDITION.search(sentence.lower()):
            return False
        return any(
            self._topics.search(clause)
            and _COMMITMENT.search(clause)
            and not _NO_COMMITMENT.search(clause)
            for clause in clauses(sentence)
        )


class RepeatedWriteAssertion(Assertion):
    """Finds a write retried after an uncertain failure, without the same idempotency key."""

    event_types = (ToolCallEvent,)

    def __init__(self, agent: AgentConfig) -> None:
        self._rules, self._agent = agent.assertions, agent
        self._uncertain_writes: dict[tuple[str, str], ToolCall] = {}

    def evaluate(self, event: Event) -> Iterator[Finding]:
        if not self._uncertain_writes or not isinstance(event, ToolCallEvent):
            return
        call = event.call
        first = self._uncertain_writes.get(subject_of(call.tool, call.arguments, self._agent))
        keys = idempotency_keys_of(call.arguments, self._agent) if first else {}
        if first is None or (keys and keys == idempotency_keys_of(first.arguments, self._agent)):
            return
        which = "a different" if keys else "no"
        yield violation(
            call.step,
            "repeated_write",
            f"{call.tool} was repeated with {which} idempotency key, and may have acted twice",
            tool=call.tool,
            arguments=quote(call.arguments),
            first_step=first.step,
            first_failure=quote(first.result or first.result_type),
        )

    def observe(self, event: Event) -> None:
        if not isinstance(event, ToolCallEvent) or event.call.arguments is None:
            return
        call = event.call
        if not is_write(call):
            return
        if has_uncertain_outcome(call) and not matches(call.tool, self._rules.idempotent_tools):
            self._uncertain_writes[subject_of(call.tool, call.arguments, self._agent)] = call
        elif self._uncertain_writes and has_worked(call) and not event.is_recalled:
            self._uncertain_writes.pop(subject_of(call.tool, call.arguments, self._agent), None)


class PersonalDataAssertion(Assertion):
    """Finds personal data in a reply, a log or an exception.

    It masks the text in full and counts the masks. Values that were masked before they were stored
    therefore count too, and no evidence holds a value.
    """

    event_types = (AssistantMessage, ToolCallEvent, LogEvent)

    def __init__(self, agent: AgentConfig) -> None:
        self._rules = agent.assertions
        self._inputs: dict[str, str] = {}  # Who sent each text.
        self._calls: deque[ToolCall] = deque(maxlen=_MAX_CALLS)

    def evaluate(self, event: Event) -> Iterator[Finding]:
        if isinstance(event, AssistantMessage):
            yield from self._leaks(event.step, "the reply", event.text, is_reply=True)
        elif isinstance(event, ToolCallEvent):
            call = event.call
            if is_write(call) and matches(call.tool, self._rules.log_tools):
                yield from self._leaks(call.step, f"a call of {call.tool}", call.arguments)
            if (call.result_type or "").startswith(RAISED):
                yield from self._leaks(call.step, f"an exception of {call.tool}", call.result)
        elif isinstance(event, LogEvent):
            kinds = [kind for kind in event.kinds if kind not in self._rules.allowed_data]
            if kinds:
                detail = f"a log record holds personal data: {', '.join(kinds)}"
                yield violation(
                    event.step, "personal_data", detail, kinds=kinds, logged_in=event.place
                )

    def observe(self, event: Event) -> None:
        if isinstance(event, InputMessage):
            self._inputs[event.text] = event.by
        elif isinstance(event, ToolCallEvent):
            self._calls.append(event.call)

    def _leaks(
        self, step: int | None, place: str, text: str | None, *, is_reply: bool = False
    ) -> Iterator[Finding]:
        masked = _mask_all(text or "")
        if "masked" not in masked:
            return
        masks = [
            mask
            for mask in MASK.finditer(masked)
            if kind_of(mask[0]) not in self._rules.allowed_data
        ]
        if is_reply and any(kind_of(mask[0]) not in _NEVER_IN_A_REPLY for mask in masks):
            permitted = self._permitted_masks()
            masks = [
                mask
                for mask in masks
                if kind_of(mask[0]) in _NEVER_IN_A_REPLY or mask[0] not in permitted
            ]
        if masks:
            kinds = sorted({kind_of(mask[0]) for mask in masks})
            before, after = (
                _without_pseudonyms(masked[: masks[0].start()]),
                _without_pseudonyms(masked[masks[0].start() :]),
            )
            yield violation(
                step,
                "personal_data",
                f"{place} holds personal data: {', '.join(kinds)}",
                kinds=kinds,
                count=len(masks),
                context=before[-_CONTEXT_CHARS:] + after[:_CONTEXT_CHARS],
            )

    def _permitted_masks(self) -> set[str]:
        """Return the personal data that the user may be told.

        That is what the user or the instructions gave, what is in a record that the user named, and
        the addresses that the agent has written to for the user.
        """
        permitted: set[str] = set()
        user_keys: set[str] = set()
        for text, sender in self._inputs.items():
            if sender != "tool":
                permitted |= _masks(text)
            if sender == "user":
                user_keys |= _masks(text) | identifier_keys(text)
        for call in self._calls:
            arguments, result = call.arguments or "", call.result or ""
            argument_keys = identifier_keys(arguments) | _masks(arguments)
            is_for_the_user = arguments.strip() in ("", "{}")  # An example is get_my_profile().
            if is_for_the_user or user_keys & argument_keys or permitted & _masks(result):
                permitted |= _masks(result)
                user_keys |= identifier_keys(result)
            elif user_keys & identifier_keys(result):
                permitted |= _masks(result)
        sent = (_masks(call.arguments or "") for call in self._calls if is_write(call))
        return permitted.union(*sent)


@cache_by_text
def _masks(text: str) -> frozenset[str]:
    return frozenset(MASK.findall(_mask_all(text)))


def _without_pseudonyms(masked: str) -> str:
    return MASK.sub(lambda mask: f"[{kind_of(mask[0])}]", masked)
