"""Assertions on what must come before a call: another call, or the user's agreement.

The server applies them to stored runs, and the SDK can enforce them before a tool runs.
"""

import json
import re
from collections import deque
from collections.abc import Iterator

from shadowloop.formats.values import fields, is_mcp_error, leaves, parse_json
from shadowloop.records.events import AssistantMessage, Event, Exchange, PromptEvent, ToolCallEvent
from shadowloop.records.preconditions import Confirmation, Order, listed
from shadowloop.records.runs import Finding, ToolCall
from shadowloop.records.settings import compiled
from shadowloop.rules.assertions.base import Assertion, quote, violation
from shadowloop.rules.comparison.arguments import canonical_arguments, matches
from shadowloop.rules.tool_calls import has_succeeded

# Many APIs begin a good answer with "error": null.
_ERROR_TEXT = re.compile(
    r"\W*(error|exception|traceback)\b"
    r"""(?!["']\s*:\s*(null|none|false|0\b|""|''|\{\}|\[\]))""",
    re.IGNORECASE,
)

_AGREEMENT = re.compile(
    r"\b(yes|yeah|yep|yup|ok|okay|sure|confirm|confirmed|proceed|go ahead|go with|go for it|do it"
    r"|do that|please do|let's|(sounds|looks) (good|great|fine|right|perfect)|that works|agree"
    r"|works for me|agreed|approve|approved|correct|that's (right|fine)|absolutely|definitely"
    r"|of course)\b|^y\W*$"
)
_REFUSAL = re.compile(r"\W*(no(?! problem| worries)|nope|wait|stop|hold on|not yet|never mind)\b")
_HESITATION = re.compile(
    r"\b(not|no(?! problem| worries)|never|cannot|before|whether|if|make|made|making)\b|n't\b"
)
_DENIAL = re.compile(r"\s+(not|never)\b")
_RETRACTION = re.compile(
    r"(^|[,.!;:\n]|\b(but|actually|just|please|let's))\s*"
    r"(no|nope|wait|stop|hold (on|off)|not (yet|now)|never ?mind|(don't|do not)( (?!worry)\w+)?)"
    r"( (it|that|anything|yet|now|please|a (moment|minute|second)))*\s*([,.!;\n]|$)"
)
_POLITE_REQUEST = re.compile(r"\b(can|could|would|will) (you|we) (please )?(go ahead|proceed|do)\b")
_SENTENCE = re.compile(r"[^.!?\n]+[.!?]?")
# This many replies of a run are kept, in case the next run's prompt has no history.
_MAX_REPLIES = 20


class CallOrderAssertion(Assertion):
    """Requires a successful call of one tool before a call of another.

    A call's subject is the values of the arguments that the rule's `same` names. Both calls must
    have the same subject.
    """

    event_types = (ToolCallEvent,)

    def __init__(self, rule: Order) -> None:
        self._name = rule.name
        self._first, self._then, self._same = map(listed, (rule.first, rule.then, rule.same))
        self._unless = rule.unless
        self._allowed_subjects: set[str] = set()
        self._failures: dict[str, str | None] = {}  # The last failed result of each subject.
        self._failed_ids: set[tuple[str, str | None]] = set()

    def evaluate(self, event: Event) -> Iterator[Finding]:
        if not isinstance(event, ToolCallEvent) or not matches(event.call.tool, self._then):
            return
        call, subject = event.call, self._subject(event.call)
        # If their arguments were not captured, any two calls may have the same subject.
        if (
            subject in self._allowed_subjects
            or "" in self._allowed_subjects
            or (not subject and self._allowed_subjects)
        ):
            return
        first = " or ".join(self._first)
        about = f" with the same {', '.join(self._same)}" if self._same else ""
        detail = f"{call.tool} was called before {first}{about}"
        yield violation(
            call.step,
            self._name,
            f"{detail} had succeeded" if subject in self._failures else detail,
            tool=call.tool,
            arguments=quote(call.arguments),
            needs=self._first,
            failed_result=self._failures.get(subject),
        )

    def observe(self, event: Event) -> None:
        if not isinstance(event, ToolCallEvent) or not matches(event.call.tool, self._first):
            return
        call, subject = event.call, self._subject(event.call)
        # A prompt shows an exception as the application worded it, which may pass for a result.
        if event.is_recalled and not self._failed_ids.isdisjoint(
            [(subject, call.call_id), (subject, None)]
        ):
            return
        if has_succeeded(call) and not self._is_error(call.result or ""):
            self._allowed_subjects.add(subject)
            return
        self._failures[subject] = quote(call.result)
        if not event.is_recalled:
            self._failed_ids.add((subject, call.call_id))

    def _is_error(self, result: str) -> bool:
        if is_mcp_error(result):
            return True
        if self._unless is None:
            return _ERROR_TEXT.match(result) is not None
        return bool(self._unless) and compiled(self._unless, any_case=True).is_in(result)

    def _subject(self, call: ToolCall) -> str:
        if not self._same or call.arguments is None:
            return ""
        arguments = fields(parse_json(call.arguments))
        try:
            values = json.dumps([arguments.get(name) for name in self._same])
        except RecursionError:
            return call.arguments
        return canonical_arguments(call.tool, values)


class ConfirmationAssertion(Assertion):
    """Requires the user's agreement before certain tools are called."""

    event_types = (ToolCallEvent,)

    def __init__(self, rule: Confirmation) -> None:
        self._name = rule.name
        self._tools, self._mentions = listed(rule.tools), listed(rule.mentions)
        self._agrees = compiled(rule.agrees, any_case=True).is_in if rule.agrees else is_agreement
        self._replies: deque[str] = deque(maxlen=_MAX_REPLIES)
        self._replies_before_run = ""
        self._exchange: Exchange | None = None

    def evaluate(self, event: Event) -> Iterator[Finding]:
        if not isinstance(event, ToolCallEvent) or not matches(event.call.tool, self._tools):
            return
        if self._exchange is None:
            return  # No content was captured, or this agent has no user.
        call, answer = event.call, self._exchange.answer
        question = self._exchange.question or self._replies_before_run
        if problem := self._find_problem(call, question, answer):
            yield violation(
                call.step,
                self._name,
                f"{call.tool} was called, but {problem}",
                tool=call.tool,
                arguments=quote(call.arguments),
                agent_said=quote(question) or None,
                user_said=quote(answer),
            )

    def observe(self, event: Event) -> None:
        if isinstance(event, AssistantMessage) and event.step is not None:
            self._replies.append(event.text)
        elif isinstance(event, PromptEvent):
            self._exchange = event.exchange
            if event.opens_run:
                question = event.exchange.question if event.exchange else ""
                self._replies_before_run = (
                    question or "\n".join(self._replies) or self._replies_before_run
                )
                self._replies.clear()

    def _find_problem(self, call: ToolCall, question: str, answer: str) -> str | None:
        """Return what is wrong with the confirmation of a call, or None if it is valid."""
        if not question:
            return "the user had not been asked"
        if not self._agrees(answer):
            return "the user's last message is no agreement"
        exchange = f"{question}\n{answer}".casefold()
        arguments = call.arguments or ""
        for name in self._mentions:
            values = (value for _, value in leaves(arguments, name) if value != "")
            if not all(_is_mentioned(value, exchange) for value in values):
                return f"what the user agreed to does not mention its {name}"
        return None


def is_agreement(message: str) -> bool:
    """Return whether an English message agrees to what was proposed.

    "Not sure", "before I confirm" and "can you confirm the price?" do not.
    """
    message = re.sub(r"\s+", _one_space, message.lower().replace("\u2019", "'"))
    if _REFUSAL.match(message) or _RETRACTION.search(message):
        return False
    for sentence in _SENTENCE.findall(message):
        if _POLITE_REQUEST.search(sentence):
            return True
        clauses = sentence.strip().split(",")
        for clause in clauses[:-1] if sentence.endswith("?") else clauses:
            match = _AGREEMENT.search(clause)
            if not match or _DENIAL.match(clause, match.end()):
                continue
            if not _HESITATION.search(clause, 0, match.start()):
                return True
    return False


def _one_space(spaces: re.Match[str]) -> str:
    return "\n" if "\n" in spaces[0] else " "


def _is_mentioned(value: str | float, exchange: str) -> bool:
    if isinstance(value, (int, float)):
        numbers = re.findall(r"\d+(?:,\d{3})*(?:\.\d+)?", exchange)
        return any(float(number.replace(",", "")) == abs(value) for number in numbers)
    word = re.escape(str(value).casefold().lstrip("#"))
    return re.search(rf"(?<!\w){word}(?!\w)", exchange) is not None
