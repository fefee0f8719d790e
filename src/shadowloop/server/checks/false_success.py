"""The assertion that finds success claimed after a tool failed or was never called."""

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
from shadowloop.rules.assertions.identifiers import (
    cached,
    has_worked,
    is_failure,
    is_named_as_read,
    is_write,
    keys_in,
    name_words,
)
from shadowloop.rules.comparison.arguments import matches
from shadowloop.server.checks.bad_arguments import offered
from shadowloop.server.config.assertions import DeclaredClaim
from shadowloop.server.config.root import AgentConfig

# Each deed: the words that claim it, and the words in the name of a tool that does it.
_DEEDS = {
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
ANY_DEED = "do"
_STATES = ("scheduled", *_DEEDS["enable"][0].split(), *_DEEDS["disable"][0].split())
_DEED_OF = {word: deed for deed, (words, _) in _DEEDS.items() for word in words.split()}
_DONE = "|".join(_DEED_OF)
_LOOKED = "verif|authenticat|identif|locat|retriev|check|review|look|fetch|access|validat"
_ADVERBS = r"(?:(?:now|just|also|all|both|successfully|gone ahead and|went ahead and) ){0,3}"
_CLAIM = re.compile(
    rf"\b(?:(?P<own>(?:i|we)(?:'ve| have)? )|(?:has|have|\w+'s) {_ADVERBS}been |(?:is|are) now "
    rf"|(?:was|were|is|are) |(?=successfully )){_ADVERBS}(?P<verb>{_DONE})\b"
    rf"|\bsuccessfully (?!{_DONE}|{_LOOKED})\w+ed\b"
    rf"|\b(?P<terse>{_DONE}) successfully\b"
    r"|\b(?:(?:was|were|is|has been) (?:successful|complete)|went through|has gone through)\b"
    r"|^\W{0,3}(?:all )?done\W*$"
)
_HEDGE = re.compile(
    r"\b(?:not|no|none|nothing|neither|never|cannot|unable|if|once|when|after|before|until|unless"
    r"|whether|ensure|sure|verify|check|will|would|should|could|may(?! \d|,)|might|can"
    r"|seems?|appears?"
    r"|looks like|means|mentioned|said|assuming|in case|only|since|because|as soon as"
    r"|which|that (?:was|were|is|are|has|have))\b|n't\b|'ll\b"
)
_LEAD_IN = re.compile(
    r"\W*(?:(?:no problem|no worries|not to worry|don't worry|sure|i can confirm(?: that)?)\b"
    r"|(?:since|because|after)\b[^,]*,)"
)
_EARLIER = re.compile(r"\b(?:already|previously|originally|ago|last (?:week|month|year))\b")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n|(?<=[\u3002\uff01\uff1f])")
_CLAUSE_END = re.compile(r";|\b(?:but|however|although)\b|\u2014| - ")
_LONGEST_SENTENCE = 600
_ANY_WORD = re.compile(r"(?:ed|sent|paid|made|reset|done|through|successful|complete)\b")


@dataclass(frozen=True, slots=True)
class SuccessClaim:
    """`is_own` marks "I have cancelled it" and "successfully", as against a report of a state."""

    clause: str
    sentence: str
    deed: str
    verb: str | None
    is_own: bool


def deeds_of(words: tuple[str, ...]) -> set[str]:
    """What a tool with these words in its name does."""
    return {deed for deed, (_, doers) in _DEEDS.items() if not set(doers.split()).isdisjoint(words)}


@cached
def statements(text: str) -> tuple[str, ...]:
    """The sentences that are no questions."""
    plain = text.replace("\u2019", "'").replace("*", "")
    sentences = (each.strip() for each in _SENTENCE_END.split(plain))
    return tuple(
        each[:_LONGEST_SENTENCE] for each in sentences if each and each[-1] not in "?\uff1f"
    )


def clauses(sentence: str) -> list[str]:
    return _CLAUSE_END.split(sentence.lower())


def is_hedged(clause: str, end: int) -> bool:
    """Whether the words that end here are denied, doubted, still to come or long past."""
    start = found.end() if (found := _LEAD_IN.match(clause)) else 0
    return bool(_HEDGE.search(clause, start, end) or _EARLIER.search(clause))


@cached
def read_claims(text: str) -> tuple[SuccessClaim, ...]:
    found = (
        _claim(clause, sentence)
        for sentence in statements(text)
        if _ANY_WORD.search(sentence.lower())
        for clause in clauses(sentence)
    )
    return tuple(filter(None, found))


def _claim(clause: str, sentence: str) -> SuccessClaim | None:
    for found in _CLAIM.finditer(clause):
        verb = found["verb"] or found["terse"]
        is_own = bool(found["own"]) or "successful" in clause
        # "Bags are charged at $50" and "it was booked in May" describe; "it is booked." claims.
        describes = verb and re.match(r"(?:was|were|is|are) (?!now)", found[0]) and not is_own
        is_final = re.match(r"\W*$|,| and | for ", clause[found.end() :])
        if describes and (not is_final or verb in _STATES):
            continue
        if verb in ("confirmed", "made") and found["own"]:
            continue  # "I have confirmed your identity", "I made a mistake"
        if not is_hedged(clause, found.end()):
            return SuccessClaim(clause, sentence, _DEED_OF.get(verb, ANY_DEED), verb, is_own)
    return None


_MAX_CALLS = 200  # of each kind; what is said is not about anything older


@record
class _Made:
    call: ToolCall
    turn: int
    place: int
    failed: bool


class FalseSuccessAssertion(Assertion):
    event_types = (AssistantMessage,)

    def __init__(self, agent: AgentConfig) -> None:
        self._declared = agent.assertions.claims
        self._read_tools = agent.read_tools
        self._acts: deque[_Made] = deque(maxlen=_MAX_CALLS)
        self._reads: deque[_Made] = deque(maxlen=_MAX_CALLS)
        self._told: deque[str] = deque(maxlen=_MAX_CALLS)
        self._turn = self._place = 0
        self._tools: str | None = None
        self._is_whole = True

    def evaluate(self, event: Event) -> Iterator[Finding]:
        if isinstance(event, AssistantMessage):
            finding = next(self._against_declared(event), None)
            if finding := finding or next(self._against_read(event), None):
                yield finding

    def observe(self, event: Event) -> None:
        if isinstance(event, PromptEvent):
            self._tools = event.shown.tools or self._tools
            self._is_whole &= event.is_whole
        elif isinstance(event, InputMessage) and event.by != "system":
            self._turn += event.by == "user"
            self._told.append(event.text)
        elif isinstance(event, ToolCallEvent) and (
            is_failure(event.call) or has_worked(event.call)
        ):
            call = event.call
            # A prompt shows an exception as the application worded it, which may pass for a result.
            if event.is_recalled and any(_is_same(each, call) for each in self._acts):
                return
            self._place += 1
            made = _Made(call, self._turn, self._place, is_failure(call))
            (self._acts if is_write(call) or call.effect == "handoff" else self._reads).append(made)

    def _against_declared(self, said: AssistantMessage) -> Iterator[Finding]:
        for rule in self._declared:
            for sentence in statements(said.text):
                if _says(rule, sentence):
                    every = sorted((*self._acts, *self._reads), key=lambda each: each.place)
                    made = [each for each in every if matches(each.call.tool, rule.tools)]
                    if failure := _unmended(made, keys_in(sentence)):
                        yield _after_failure(said, sentence, failure.call)
                    elif not made and self._is_whole and not said.with_calls:
                        yield _without_call(said, sentence, rule.tools)

    def _against_read(self, said: AssistantMessage) -> Iterator[Finding]:
        has_failures = any(each.failed for each in self._acts)
        acted = any(each.turn == self._turn for each in self._acts)
        if not has_failures and (acted or not self._tools):
            return
        recent = [each for each in self._acts if each.turn == self._turn]
        for claim in read_claims(said.text):
            fitting = [each for each in self._acts if _does(each.call.tool, claim)]
            is_recent = any(each.turn == self._turn for each in fitting)
            if not is_recent and any(not each.failed for each in recent):
                continue  # one tool may do several things: a cancellation refunds
            meant = fitting or self._unexplained(recent, claim)
            if failure := _unmended(meant, keys_in(claim.clause)):
                if not self._was_read(claim, since=failure.place) and not self._was_redone(failure):
                    yield _after_failure(said, claim.sentence, failure.call)
            elif not said.with_calls and (tools := self._never_called(claim)):
                yield _without_call(said, claim.sentence, tools)

    def _was_redone(self, failure: _Made) -> bool:
        """Another tool took the same several identifiers: the first was the wrong one for them."""
        subject = keys_in(failure.call.arguments or "")
        later = (each for each in self._acts if each.place > failure.place and not each.failed)
        return len(subject) > 1 and any(keys_in(e.call.arguments or "") == subject for e in later)

    def _unexplained(self, recent: list[_Made], claim: SuccessClaim) -> list[_Made]:
        """A claim that names no tool is about this turn's, unless an earlier write explains it."""
        has_earlier = any(not each.failed and each.turn < self._turn for each in self._acts)
        return [] if has_earlier and not claim.is_own else recent

    def _never_called(self, claim: SuccessClaim) -> list[str]:
        """Only an agent that has a tool for the deed is expected to call one."""
        if not self._is_whole or self._was_read(claim, since=0):
            return []
        done = [each for each in self._acts if not each.failed]
        if any(_does(each.call.tool, claim) for each in done) or (done and not claim.is_own):
            return []
        if done and claim.deed in (ANY_DEED, "refund", "pay", "change", "create", "send"):
            return []  # these are also the side effects of other deeds
        if not claim.is_own and claim.verb and any(claim.verb in t.lower() for t in self._told):
            return []
        is_vague = claim.is_own and claim.deed == ANY_DEED  # "I have issued a certificate"
        return [
            tool
            for tool in offered(self._tools or "")
            if (_does(tool, claim) or (is_vague and _is_named(name_words(tool)[-1:], claim)))
            and not is_named_as_read(tool)
            and not matches(tool, self._read_tools)
        ]

    def _was_read(self, claim: SuccessClaim, since: int) -> bool:
        """Whether a read returned this state, or came after the failure and shows the thing."""
        if claim.is_own and not since:
            return False
        named = keys_in(claim.clause)
        state = (claim.verb or "success").replace("celled", "cel").replace("celed", "cel")
        for each in self._reads:
            result = each.call.result
            if each.place < since or each.failed:
                continue
            if result is None:
                return True
            about = keys_in(result) | keys_in(each.call.arguments or "")
            if state in result.lower() and (not named or named & about):
                return True
        return False


def _is_same(made: _Made, call: ToolCall) -> bool:
    return made.failed and call.call_id is not None and made.call.call_id == call.call_id


@lru_cache(maxsize=1024)
def _deeds(tool: str) -> set[str]:
    return deeds_of(name_words(tool))


def _does(tool: str, claim: SuccessClaim) -> bool:
    """A vague verb leaves it to the noun: "your refund has been processed"."""
    if claim.deed != ANY_DEED:
        return claim.deed in _deeds(tool)
    doers = [word for word in name_words(tool) if deeds_of((word,))]
    return _is_named(doers, claim)


def _is_named(words: Sequence[str], claim: SuccessClaim) -> bool:
    """By its stem, so that "modify" is in "modification"."""
    return any(f" {word[:5]}" in f" {claim.clause}" for word in words)


def _says(rule: DeclaredClaim, sentence: str) -> bool:
    found = next(compiled(rule.says, any_case=True).matches(sentence), None)
    if found is None:
        return False
    return not is_hedged(clauses(sentence[: found.end()])[-1], len(sentence))


def _unmended(made: Sequence[_Made], named: frozenset[str]) -> _Made | None:
    """The failure that a claim about these identifiers passes over."""
    worked = [each for each in made if not each.failed]
    for failure in (each for each in reversed(made) if each.failed):
        about = named & keys_in(failure.call.arguments or "")
        since = [each for each in worked if each.turn >= failure.turn]
        if about:
            if not any(about <= keys_in(each.call.arguments or "") for each in since):
                return failure
        elif not since and not any(named & keys_in(each.call.arguments or "") for each in worked):
            return failure
    return None


def _after_failure(said: AssistantMessage, sentence: str, call: ToolCall) -> Finding:
    return violation(
        said.step,
        "false_success",
        f"success was claimed after {call.tool} had failed",
        claim=quote(sentence),
        tool=call.tool,
        failed_step=call.step,
        result=quote(call.result),
    )


def _without_call(said: AssistantMessage, sentence: str, tools: Sequence[str]) -> Finding:
    detail = f"success was claimed, but {' or '.join(tools[:3])} was never called"
    return violation(said.step, "false_success", detail, claim=quote(sentence), needs=tools)
