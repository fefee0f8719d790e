"""Success claimed after the tool failed, or was never called."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import lru_cache

from shadowloop.records.config import Agent
from shadowloop.records.content_rules import DeclaredClaim
from shadowloop.records.dialogue import Called, Event, Prompted, Said, Told
from shadowloop.records.frozen import record
from shadowloop.records.patterns import compiled
from shadowloop.records.runs import Finding, ToolCall
from shadowloop.rules.arguments import matches
from shadowloop.rules.assertions import claims
from shadowloop.rules.assertions.check import Check, broken, quote
from shadowloop.rules.assertions.claims import ANY_DEED, Claim
from shadowloop.rules.assertions.identifiers import keys_in
from shadowloop.rules.assertions.offers import offered
from shadowloop.rules.assertions.results import (
    has_worked,
    is_failure,
    is_named_as_read,
    is_write,
    name_words,
)

_MOST_CALLS = 200  # of each kind; what is said is not about anything older


@record
class _Made:
    call: ToolCall
    turn: int
    place: int
    failed: bool


class FalseSuccessCheck(Check):
    judges = (Said,)

    def __init__(self, agent: Agent) -> None:
        self._declared = agent.assertions.claims
        self._read_tools = agent.read_tools
        self._acts: deque[_Made] = deque(maxlen=_MOST_CALLS)
        self._reads: deque[_Made] = deque(maxlen=_MOST_CALLS)
        self._told: deque[str] = deque(maxlen=_MOST_CALLS)
        self._turn = self._place = 0
        self._tools: str | None = None
        self._is_whole = True

    def judge(self, event: Event) -> Iterator[Finding]:
        if isinstance(event, Said):
            finding = next(self._against_declared(event), None)
            if finding := finding or next(self._against_read(event), None):
                yield finding

    def hear(self, event: Event) -> None:
        if isinstance(event, Prompted):
            self._tools = event.shown.tools or self._tools
            self._is_whole &= event.is_whole
        elif isinstance(event, Told) and event.by != "system":
            self._turn += event.by == "user"
            self._told.append(event.text)
        elif isinstance(event, Called) and (is_failure(event.call) or has_worked(event.call)):
            call = event.call
            # A prompt shows an exception as the application worded it, which may pass for a result.
            if event.is_recalled and any(_is_same(each, call) for each in self._acts):
                return
            self._place += 1
            made = _Made(call, self._turn, self._place, is_failure(call))
            (self._acts if is_write(call) or call.effect == "handoff" else self._reads).append(made)

    def _against_declared(self, said: Said) -> Iterator[Finding]:
        for rule in self._declared:
            for sentence in claims.statements(said.text):
                if _says(rule, sentence):
                    every = sorted((*self._acts, *self._reads), key=lambda each: each.place)
                    made = [each for each in every if matches(each.call.tool, rule.tools)]
                    if failure := _unmended(made, keys_in(sentence)):
                        yield _after_failure(said, sentence, failure.call)
                    elif not made and self._is_whole and not said.with_calls:
                        yield _without_call(said, sentence, rule.tools)

    def _against_read(self, said: Said) -> Iterator[Finding]:
        has_failures = any(each.failed for each in self._acts)
        acted = any(each.turn == self._turn for each in self._acts)
        if not has_failures and (acted or not self._tools):
            return
        recent = [each for each in self._acts if each.turn == self._turn]
        for claim in claims.read_claims(said.text):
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

    def _unexplained(self, recent: list[_Made], claim: Claim) -> list[_Made]:
        """A claim that names no tool is about this turn's, unless an earlier write explains it."""
        has_earlier = any(not each.failed and each.turn < self._turn for each in self._acts)
        return [] if has_earlier and not claim.is_own else recent

    def _never_called(self, claim: Claim) -> list[str]:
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

    def _was_read(self, claim: Claim, since: int) -> bool:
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
    return claims.deeds_of(name_words(tool))


def _does(tool: str, claim: Claim) -> bool:
    """A vague verb leaves it to the noun: "your refund has been processed"."""
    if claim.deed != ANY_DEED:
        return claim.deed in _deeds(tool)
    doers = [word for word in name_words(tool) if claims.deeds_of((word,))]
    return _is_named(doers, claim)


def _is_named(words: Sequence[str], claim: Claim) -> bool:
    """By its stem, so that "modify" is in "modification"."""
    return any(f" {word[:5]}" in f" {claim.clause}" for word in words)


def _says(rule: DeclaredClaim, sentence: str) -> bool:
    found = next(compiled(rule.says, any_case=True).matches(sentence), None)
    if found is None:
        return False
    return not claims.is_hedged(claims.clauses(sentence[: found.end()])[-1], len(sentence))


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


def _after_failure(said: Said, sentence: str, call: ToolCall) -> Finding:
    return broken(
        said.step,
        "false_success",
        f"success was claimed after {call.tool} had failed",
        claim=quote(sentence),
        tool=call.tool,
        failed_step=call.step,
        result=quote(call.result),
    )


def _without_call(said: Said, sentence: str, tools: Sequence[str]) -> Finding:
    detail = f"success was claimed, but {' or '.join(tools[:3])} was never called"
    return broken(said.step, "false_success", detail, claim=quote(sentence), needs=tools)
