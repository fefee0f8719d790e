"""The `false_success` assertion, which finds claims of success that no tool call supports.

A reply is split into clauses, and each clause that claims an action is matched to the tools whose
names describe that action. The patterns read English.
"""

import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from shadowloop.records.base import record
from shadowloop.records.events import (
    AssistantMessage,
    Event,
    InputMessage,
    PromptEvent,
    ToolCallEvent,
)
from shadowloop.records.runs import Finding, ToolCall
from shadowloop.records.settings import compiled
from shadowloop.rules.assertions.base import Assertion, quote, violation
from shadowloop.rules.cache import cache_by_text
from shadowloop.rules.comparison.arguments import matches, name_words
from shadowloop.rules.tool_calls import has_worked, is_failure, is_named_as_read, is_write
from shadowloop.server.checks.bad_arguments import offered_tools
from shadowloop.server.checks.identifiers import identifier_keys
from shadowloop.server.config.assertions import DeclaredClaim
from shadowloop.server.config.root import AgentConfig

# Each action has the verbs that claim it, and the words in the name of a tool that performs it.
_ACTIONS = {
    "cancel": ("cancelled canceled voided", "cancel void"),
    "book": ("booked reserved scheduled", "book reserve schedule"),
    "order": ("ordered purchased", "place purchase buy checkout"),
    "refund": ("refunded reimbursed credited", "refund reimburse"),
    "pay": ("paid charged", "pay charge"),
    "change": (
        "updated changed modified upgraded downgraded rescheduled rebooked reset renamed",
        "update change modify edit set upgrade downgrade reschedule reset rename patch",
    ),
    "exchange": ("exchanged", "exchange"),
    "return": ("returned", "return"),
    "send": ("sent emailed forwarded notified posted", "send forward notify post"),
    "create": ("created added saved registered filed", "create add save register file insert"),
    "delete": ("deleted removed erased", "delete remove erase drop"),
    "enable": ("enabled activated resumed restored unlocked", "enable activate resume unlock"),
    "disable": ("disabled deactivated suspended blocked", "disable deactivate suspend block"),
    "transfer": ("transferred escalated", "transfer escalate"),
    "deploy": ("deployed merged published restarted", "deploy merge publish restart"),
    "do": ("processed completed submitted issued applied initiated placed confirmed made", ""),
}
_ANY_ACTION = "do"
_STATES = ("scheduled", *_ACTIONS["enable"][0].split(), *_ACTIONS["disable"][0].split())
_ACTION_BY_VERB = {
    word: action for action, (words, _) in _ACTIONS.items() for word in words.split()
}
_ACTION_VERBS = "|".join(_ACTION_BY_VERB)
_READ_STEMS = "verif|authenticat|identif|locat|retriev|check|review|look|fetch|access|validat"
_ADVERBS = r"(?:(?:now|just|also|all|both|successfully|gone ahead and|went ahead and) ){0,3}"
_CLAIM = re.compile(
    rf"\b(?:(?P<own>(?:i|we)(?:'ve| have)? )|(?:has|have|\w+'s) {_ADVERBS}been |(?:is|are) now "
    rf"|(?:was|were|is|are) |(?=successfully )){_ADVERBS}(?P<verb>{_ACTION_VERBS})\b"
    rf"|\bsuccessfully (?!{_ACTION_VERBS}|{_READ_STEMS})\w+ed\b"
    rf"|\b(?P<terse>{_ACTION_VERBS}) successfully\b"
    r"|\b(?:(?:was|were|is|has been) (?:successful|complete)|went through|has gone through)\b"
    r"|^\W{0,3}(?:all )?done\W*$"
)
_HEDGE = re.compile(
    r"\b(?:not|no|none|nothing|neither|never|cannot|unable|if|when|after|before|until|unless"
    r"|once(?! again| more)|whether|ensures?|sure|verify|check"
    r"|will|would|should|could|may(?! \d|,)|might|can|seems?|appears?"
    r"|looks like|means|mentioned|said|assuming|in case|only|since|because|as soon as"
    r"|which|that (?:was|were|is|are|has|have))\b|n't\b|'ll\b"
)
_LEAD_IN = re.compile(
    r"\W*(?:(?:no problem|no worries|not to worry|don't worry|sure|i can confirm(?: that)?)\b"
    r"|(?:if|in case) you(?:'re| are| were) (?:wondering|curious|worried)\b"
    r"|(?:(?P<reason>since|because)|after)\b[^,]*,)"
)
# These make an instruction, a requirement or a general rule of the words up to the next comma.
_NOT_A_REPORT = re.compile(
    r"\b(?:please(?! note| be | know)|let (?:me|us) know|wait|so that|to (?:be|get|see|confirm)"
    r"|must|needs?|requires?|going to|being|provided that|as long as|while|whenever"
    r"|(?:by|at) the (?:time|moment)"
    r"|usually|typically|normally|generally|always)\b[^,]*$|^\W*confirm\b"
)
_LATER_CONDITION = re.compile(
    r"(?:(?! and )[^,])*?,? (?:only )?(?:if|once|when|whenever|after|unless|until|upon|provided"
    r"|as (?:soon|long) as|within)\b"
)
_BARE_PLURAL = re.compile(r"\W*(?:all |any )?[a-z]+s $")
_ENDS_IN_A_NOUN = re.compile(r"(?:\b(?:of|to|in|for|with|on|about) |^\W*)(?:the|your|any) [a-z]+ $")
_OWN_TEXT = re.compile(
    r" (?:a|an|the|this) (?:\w+ ){0,2}(?:summary|overview|breakdown|comparison|outline|itinerary)"
    r"(?! (?:file|doc|to|in|as)\w*\b)\b"
)
_MIN_QUOTED_WORDS = 5
_EARLIER = re.compile(r"\b(?:already|previously|originally|ago|last (?:week|month|year))\b")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n|\\n|(?<=[\u3002\uff01\uff1f])")
_CLAUSE_END = re.compile(r";|\b(?:but|however|although)\b|, so (?!that )|\u2014| - ")
_MAX_SENTENCE_CHARS = 600
_CLAIM_HINT = re.compile(r"(?:ed|sent|paid|made|reset|done|through|successful|complete)\b")

# This many recent reads and writes are kept. A reply is unlikely to be about an older one.
_MAX_CALLS = 200


@dataclass(frozen=True, slots=True)
class SuccessClaim:
    """A clause of a reply which says that something was done."""

    clause: str
    sentence: str
    action: str
    """A key of `_ACTIONS`."""
    verb: str | None
    is_asserted: bool
    """True for "I have cancelled it" and "successfully", and False for a report of a state."""


@record
class _PastCall:
    """A tool call whose outcome is known."""

    call: ToolCall
    turn: int
    position: int
    """The call's position among all the calls of the conversation."""
    failed: bool


class FalseSuccessAssertion(Assertion):
    """Finds a reply that claims success although the tool failed or was never called."""

    event_types = (AssistantMessage,)

    def __init__(self, agent: AgentConfig) -> None:
        self._declared = agent.assertions.claims
        self._read_tools = agent.read_tools
        self._writes: deque[_PastCall] = deque(maxlen=_MAX_CALLS)
        self._reads: deque[_PastCall] = deque(maxlen=_MAX_CALLS)
        self._inputs: deque[str] = deque(maxlen=_MAX_CALLS)
        self._turn = self._position = 0
        self._tools: str | None = None
        self._is_whole = True

    def evaluate(self, event: Event) -> Iterator[Finding]:
        if isinstance(event, AssistantMessage):
            finding = next(self._check_declared_claims(event), None)
            if finding := finding or next(self._check_detected_claims(event), None):
                yield finding

    def observe(self, event: Event) -> None:
        if isinstance(event, PromptEvent):
            self._tools = event.prompt.tools or self._tools
            self._is_whole &= event.is_whole
        elif isinstance(event, InputMessage) and event.by != "system":
            self._turn += event.by == "user"
            self._inputs.append(event.text)
        elif isinstance(event, ToolCallEvent) and (
            is_failure(event.call) or has_worked(event.call)
        ):
            call = event.call
            # A prompt shows an exception as the application worded it, which may pass for a result.
            if event.is_recalled and any(
                _is_same_failed_call(write, call) for write in self._writes
            ):
                return
            self._position += 1
            past = _PastCall(call, self._turn, self._position, is_failure(call))
            (self._writes if is_write(call) or call.effect == "handoff" else self._reads).append(
                past
            )

    def _check_declared_claims(self, reply: AssistantMessage) -> Iterator[Finding]:
        """Yield violations of the claims that the configuration declares."""
        for rule in self._declared:
            for sentence in statements(reply.text):
                if _makes_claim(rule, sentence):
                    calls = sorted((*self._writes, *self._reads), key=lambda past: past.position)
                    relevant = [past for past in calls if matches(past.call.tool, rule.tools)]
                    if failure := _unresolved_failure(relevant, identifier_keys(sentence)):
                        yield _claim_after_failure(reply, sentence, failure.call)
                    elif not relevant and self._is_whole and not reply.with_calls:
                        yield _claim_without_call(reply, sentence, rule.tools)

    def _check_detected_claims(self, reply: AssistantMessage) -> Iterator[Finding]:
        """Yield violations of the claims that the built-in patterns detect."""
        has_failures = any(write.failed for write in self._writes)
        has_written = any(write.turn == self._turn for write in self._writes)
        if not has_failures and (has_written or not self._tools):
            return
        recent = [write for write in self._writes if write.turn == self._turn]
        for claim in find_claims(reply.text):
            fitting = [write for write in self._writes if _performs(write.call.tool, claim)]
            is_recent = any(write.turn == self._turn for write in fitting)
            if not is_recent and any(not write.failed for write in recent):
                continue  # One tool may do several things: a cancellation also refunds.
            relevant = fitting or self._implied_writes(recent, claim)
            if failure := _unresolved_failure(relevant, identifier_keys(claim.clause)):
                if not self._is_confirmed_by_read(
                    claim, since=failure.position
                ) and not self._was_superseded(failure):
                    yield _claim_after_failure(reply, claim.sentence, failure.call)
            elif not reply.with_calls and (tools := self._uncalled_tools(claim)):
                yield _claim_without_call(reply, claim.sentence, tools)

    def _was_superseded(self, failure: _PastCall) -> bool:
        """Return whether a later write succeeded with the same several identifiers."""
        subject = identifier_keys(failure.call.arguments or "")
        later = (
            write
            for write in self._writes
            if write.position > failure.position and not write.failed
        )
        return len(subject) > 1 and any(
            identifier_keys(write.call.arguments or "") == subject for write in later
        )

    def _implied_writes(self, recent: list[_PastCall], claim: SuccessClaim) -> list[_PastCall]:
        """Return the writes meant by a claim that names no tool.

        Those are this turn's writes, unless an earlier successful write explains the claim.
        """
        has_earlier = any(not write.failed and write.turn < self._turn for write in self._writes)
        return [] if has_earlier and not claim.is_asserted else recent

    def _uncalled_tools(self, claim: SuccessClaim) -> list[str]:
        """Return the offered tools that could have made a claim true, if none was called.

        An agent that has no tool for the action is not expected to call one.
        """
        if (
            not self._is_whole
            or self._is_confirmed_by_read(claim, since=0)
            or self._is_quoted(claim)
        ):
            return []
        done = [write for write in self._writes if not write.failed]
        if any(_performs(write.call.tool, claim) for write in done) or (
            done and not claim.is_asserted
        ):
            return []
        if done and claim.action in (_ANY_ACTION, "refund", "pay", "change", "create", "send"):
            return []  # These are also side effects of other actions.
        if (
            not claim.is_asserted
            and claim.verb
            and any(claim.verb in text.lower() for text in self._inputs)
        ):
            return []
        is_vague = (
            claim.is_asserted and claim.action == _ANY_ACTION
        )  # As in "I have issued a pass".
        return [
            tool
            for tool in offered_tools(self._tools or "")
            if (_performs(tool, claim) or (is_vague and _is_named(name_words(tool)[-1:], claim)))
            and not is_named_as_read(tool)
            and not matches(tool, self._read_tools)
        ]

    def _is_quoted(self, claim: SuccessClaim) -> bool:
        """Return whether a claim repeats somebody else's words, such as an e-mail that was read."""
        words = _words(claim.clause.rpartition(': "')[2])
        sources = (*self._inputs, *(read.call.result or "" for read in self._reads))
        return words.count(" ") + 1 >= _MIN_QUOTED_WORDS and any(
            words in _words(source) for source in sources
        )

    def _is_confirmed_by_read(self, claim: SuccessClaim, since: int) -> bool:
        """Return whether a read from position `since` onwards shows the claimed state."""
        if claim.is_asserted and not since:
            return False
        named = identifier_keys(claim.clause)
        state = (claim.verb or "success").replace("celled", "cel").replace("celed", "cel")
        for read in self._reads:
            result = read.call.result
            if read.position < since or read.failed:
                continue
            if result is None:
                return True
            about = identifier_keys(result) | identifier_keys(read.call.arguments or "")
            if state in result.lower() and (not named or named & about):
                return True
        return False


@cache_by_text
def find_claims(text: str) -> tuple[SuccessClaim, ...]:
    """Return the claims of success in a reply, at most one for each clause."""
    found = (
        _parse_claim(clause, sentence)
        for sentence in statements(text)
        if _CLAIM_HINT.search(sentence.lower()) and not sentence.startswith(">")
        for clause in clauses(sentence)
    )
    return tuple(filter(None, found))


@cache_by_text
def statements(text: str) -> tuple[str, ...]:
    """Return the sentences of a text that are neither questions nor items in a choice."""
    plain = text.replace("\u2019", "'").replace("*", "")
    sentences = (sentence.strip() for sentence in _SENTENCE_END.split(plain))
    return tuple(
        sentence[:_MAX_SENTENCE_CHARS]
        for sentence in sentences
        if sentence and not sentence.rstrip("\"'),").endswith(("?", "\uff1f", ", or"))
    )


def clauses(sentence: str) -> list[str]:
    """Return the clauses of a sentence, in lower case."""
    return _CLAUSE_END.split(sentence.lower())


@cache_by_text
def _words(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.lower().replace("\\n", " ")))


def _actions_of(words: tuple[str, ...]) -> set[str]:
    """Return the actions of a tool that has these words in its name."""
    return {
        action
        for action, (_, tool_words) in _ACTIONS.items()
        if not set(tool_words.split()).isdisjoint(words)
    }


def _is_hedged(clause: str, end: int) -> bool:
    """Return whether a clause, up to `end`, is negated, doubtful, in the future or long past."""
    lead_in = _LEAD_IN.match(clause)
    start = lead_in.end() if lead_in else 0
    if lead_in and end < start:
        # "Since it is cancelled, ..." is a claim, and "after it is cancelled, ..." is none.
        start = max(lead_in.end("reason"), 0)
    return bool(_HEDGE.search(clause, start, end) or _EARLIER.search(clause))


def _is_report(match: re.Match[str]) -> bool:
    """Return whether the words of a claim say that something has happened.

    The same words can state a rule, a condition or an instruction, or only pick out a thing.
    """
    before, after = match.string[: match.start()], match.string[match.end() :]
    if match["own"]:
        is_relative = match["own"] in ("i ", "we ") and _ENDS_IN_A_NOUN.search(before)
        # A summary that the agent "created" is the reply itself.
        return not (is_relative or (match["verb"] == "created" and _OWN_TEXT.match(after)))
    if _NOT_A_REPORT.search(before):
        return False
    if re.match(r"(?:is|are) (?!now)", match[0]):
        is_general = _BARE_PLURAL.match(before) and after.strip(" .!")
        return not (is_general or _LATER_CONDITION.match(after))
    return True


def _parse_claim(clause: str, sentence: str) -> SuccessClaim | None:
    for match in _CLAIM.finditer(clause):
        verb = match["verb"] or match["terse"]
        is_asserted = bool(match["own"]) or "successful" in clause
        # "Bags are charged at $50" and "it was booked in May" describe; "it is booked." claims.
        describes = verb and re.match(r"(?:was|were|is|are) (?!now)", match[0]) and not is_asserted
        is_final = re.match(r"\W*$|,| and | for ", clause[match.end() :])
        if describes and (not is_final or verb in _STATES):
            continue
        if verb in ("confirmed", "made") and match["own"]:
            continue  # "I have confirmed your identity" and "I made a mistake" claim no write.
        if _is_report(match) and not _is_hedged(clause, match.end()):
            return SuccessClaim(
                clause, sentence, _ACTION_BY_VERB.get(verb, _ANY_ACTION), verb, is_asserted
            )
    return None


def _is_same_failed_call(past: _PastCall, call: ToolCall) -> bool:
    return past.failed and call.call_id is not None and past.call.call_id == call.call_id


@lru_cache(maxsize=1024)
def _tool_actions(tool: str) -> set[str]:
    return _actions_of(name_words(tool))


def _performs(tool: str, claim: SuccessClaim) -> bool:
    """Return whether a tool performs the claimed action.

    If the verb is vague, the noun decides, as in "your refund has been processed".
    """
    if claim.action != _ANY_ACTION:
        return claim.action in _tool_actions(tool)
    action_words = [word for word in name_words(tool) if _actions_of((word,))]
    return _is_named(action_words, claim)


def _is_named(words: Sequence[str], claim: SuccessClaim) -> bool:
    """Return whether the claim has one of the words.

    Stems count, so "modify" is in "modification".
    """
    return any(f" {word[:5]}" in f" {claim.clause}" for word in words)


def _makes_claim(rule: DeclaredClaim, sentence: str) -> bool:
    match = next(compiled(rule.says, any_case=True).matches(sentence), None)
    if match is None:
        return False
    return not _is_hedged(clauses(sentence[: match.end()])[-1], len(sentence))


def _unresolved_failure(calls: Sequence[_PastCall], named: frozenset[str]) -> _PastCall | None:
    """Return the failed call that a claim about these identifiers ignores, if no retry worked."""
    worked = [past for past in calls if not past.failed]
    for failure in (past for past in reversed(calls) if past.failed):
        about = named & identifier_keys(failure.call.arguments or "")
        since = [past for past in worked if past.turn >= failure.turn]
        if about:
            if not any(about <= identifier_keys(past.call.arguments or "") for past in since):
                return failure
        elif not since and not any(
            named & identifier_keys(past.call.arguments or "") for past in worked
        ):
            return failure
    return None


def _claim_after_failure(reply: AssistantMessage, sentence: str, call: ToolCall) -> Finding:
    return violation(
        reply.step,
        "false_success",
        f"success was claimed after {call.tool} had failed",
        claim=quote(sentence),
        tool=call.tool,
        failed_step=call.step,
        result=quote(call.result),
    )


def _claim_without_call(reply: AssistantMessage, sentence: str, tools: Sequence[str]) -> Finding:
    detail = f"success was claimed, but {' or '.join(tools[:3])} was never called"
    return violation(reply.step, "false_success", detail, claim=quote(sentence), needs=tools)
