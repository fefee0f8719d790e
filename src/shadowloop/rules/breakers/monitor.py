"""The breaker rules. The SDK applies them to a live run, and the server to a stored one."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from shadowloop.records.base import record
from shadowloop.records.limits import Limits
from shadowloop.records.messages import Message, PromptView, Text, Usage
from shadowloop.records.runs import Finding, Run, Step, ToolCall, seconds_between
from shadowloop.rules.breakers.call_loops import (
    CallLoop,
    LoopCall,
    LoopState,
    since_last_reply,
    state_from_history,
)
from shadowloop.rules.breakers.repeats import Excess

SMALLEST_WINDOW_TOKENS = 4_000  # of a chat model; a context that is safe in it needs no look-up


def crowded_window(step: Step, limits: Limits) -> str | None:
    """Describe a context that fills more of the window than it may. An unknown one never does."""
    context, share = step.context_tokens, limits.max_context_share
    if not context or share is None:
        return None
    if limits.context_window_tokens is None and context / SMALLEST_WINDOW_TOKENS <= share:
        return None
    window = window_of(step, limits)
    if not window or context / window <= share:
        return None
    return (
        f"the context fills {context / window:.0%} of the window, "
        f"{context:,} of {window:,} tokens (limit {share:.0%})"
    )


def full_window(step: Step, first_context: int, limits: Limits) -> str | None:
    """Describe a context that has grown to the end of the window since `first_context`.

    A run that began there did not run away, so a long conversation is not stopped turn after turn.
    """
    context, share = step.context_tokens, limits.stop_context_share
    if not context or share is None:
        return None
    window = limits.context_window_tokens
    if window is None and step.model and context / SMALLEST_WINDOW_TOKENS > share:
        known = _known_window(step.model)
        window = None if known.can_be_larger else known.tokens
    if not window or not first_context / window <= share < context / window:
        return None
    return (
        f"the context grew to {context / window:.0%} of the window, "
        f"{context:,} of {window:,} tokens (limit {share:.0%})"
    )


def window_of(step: Step, limits: Limits) -> int | None:
    # A tool's own prompt may well go to another model than the one that the override describes.
    given = None if step.in_tool else limits.context_window_tokens
    return given or (_known_window(step.model).tokens if step.model else None)


class _Window(NamedTuple):
    tokens: int | None = None
    can_be_larger: bool = False
    """Whether the model has a price for prompts beyond `tokens`, so that some users have more."""


@lru_cache(maxsize=1024)
def _known_window(model: str) -> _Window:
    import genai_prices  # here, because it loads pydantic, an HTTP client and every price

    try:
        found = genai_prices.calc_price(genai_prices.Usage(), model)
    except LookupError:
        return _Window()
    tokens = found.model.context_window
    tiers = getattr(vars(found.model_price).get("input_mtok"), "tiers", ())
    return _Window(tokens, tokens is not None and any(tier.start >= tokens for tier in tiers))


_TRUNCATED, _FILTERED = "truncated_reply", "filtered_reply"
_DETAILS = {
    _TRUNCATED: "the reply was cut off",
    _FILTERED: "the provider filtered or refused the reply",
}

_REASONS = {
    "length": _TRUNCATED,  # OpenAI chat, the GenAI conventions
    "max_output_tokens": _TRUNCATED,  # OpenAI Responses
    "max_tokens": _TRUNCATED,  # Anthropic, Gemini, Bedrock
    "model_context_window_exceeded": _TRUNCATED,  # Anthropic
    "content_filter": _FILTERED,  # OpenAI, the GenAI conventions
    "refusal": _FILTERED,  # Anthropic
    "content_filtered": _FILTERED,  # Bedrock
    "guardrail_intervened": _FILTERED,  # Bedrock
    "safety": _FILTERED,  # Gemini
    "recitation": _FILTERED,  # Gemini
    "prohibited_content": _FILTERED,  # Gemini
}


def finish_rule(finish_reason: str | None) -> str | None:
    """Return `truncated_reply`, `filtered_reply`, or None for a reply that ended as it should."""
    return _REASONS.get((finish_reason or "").lower().replace("-", "_"))


def unfinished_reply(step: Step) -> Finding | None:
    rule = finish_rule(step.finish_reason)
    if rule is None:
        return None
    return Finding(step.number, rule, f"{_DETAILS[rule]} (finish reason {step.finish_reason})")


# Notice a model saying the same thing again and again, in one reply or step after step.
#
# No description quotes the text, since findings are kept even where content is not.


SHORTEST_TEXT = 50  # characters; "One moment." and a classifier's label recur in healthy runs
SHORTEST_CHANT = 500  # characters, all rounds together
FEWEST_ROUNDS = 4  # with fewer, `_periodic_places` could step over a chant


@record
class RepeatedText:
    """Hashes of the last reply and of the user's words before it, and how often they have come."""

    text: int | None = None
    times: int = 0
    words: int | None = None

    def after(self, decision: Message, shown: PromptView) -> "RepeatedText":
        """Return the state after a step. One that calls tools is judged by its calls instead."""
        text = "" if decision.requests else " ".join(decision.text.split())
        if len(text) < SHORTEST_TEXT:
            return RepeatedText()
        texts = tuple([each.text for each in since_last_reply(shown) if each.opens_turn])
        words = hash(texts) if texts else self.words
        is_same = (hash(text), words) == (self.text, self.words)
        return RepeatedText(hash(text), self.times + 1 if is_same else 1, words)

    def excess(self, limits: Limits) -> str | None:
        allowed = limits.max_text_repeats
        if allowed is None or self.times <= allowed:
            return None
        return f"the same text came in {self.times} steps running (limit {allowed})"


def chant(reply: str, limits: Limits) -> str | None:
    """Describe a passage that one reply holds back to back more often than it may.

    Closed code blocks, and passages without a letter, are data or layout and do not count.
    """
    if limits.max_text_repeats is None or len(reply) < SHORTEST_CHANT:
        return None
    allowed = max(limits.max_text_repeats, FEWEST_ROUNDS - 1)
    for prose in _outside_code(reply):
        text = " ".join(prose.split()) + " "  # so that the last round ends as the others do
        for start, period in _periodic_places(text):
            if not any(character.isalpha() for character in text[start : start + period]):
                continue
            rounds = _stretch(text, start, period) // period
            if rounds > allowed and rounds * period >= SHORTEST_CHANT:
                return (
                    f"a passage of {period:,} characters came {rounds:,} times running "
                    f"in one reply (limit {allowed})"
                )
    return None


def _outside_code(reply: str) -> list[str]:
    """A block that never closes stays in: a model that chants is cut off inside it."""
    pieces = reply.split("```")
    unclosed = pieces[-1:] if len(pieces) % 2 == 0 else []
    return pieces[::2] + unclosed


def _periodic_places(text: str) -> Iterator[tuple[int, int]]:
    """Places at which the text recurs at once, each with the distance at which it does.

    A sample at least as long as a passage next occurs exactly one round later. Doubling the
    sample's size finds passages of any length with a few searches, where trying each is quadratic.
    """
    size = SHORTEST_CHANT // FEWEST_ROUNDS
    while 2 * size <= len(text):
        for start in range(0, len(text) - size, size // 2):
            again = text.find(text[start : start + size], start + 1, start + 2 * size)
            if again != -1:
                yield start, again - start
        size *= 2


def _stretch(text: str, start: int, period: int) -> int:
    """The length of the text around `start` that repeats with this period."""
    end = start + period
    while end < len(text) and text[end] == text[end - period]:
        end += 1
    while start > 0 and text[start - 1] == text[start - 1 + period]:
        start -= 1
    return end - start


@dataclass(frozen=True, slots=True)
class BreakerState:
    """What one run of a conversation hands to the next.

    `first_contexts` is keyed by whether the prompt offered tools, so that a small call to a
    router or a classifier is not taken for the start of the agent's own context. After a run that
    `has_looped`, counting starts afresh, so that one trip does not stop every later turn.
    """

    calls: LoopState = field(default_factory=LoopState)
    first_contexts: Mapping[bool, int] = field(default_factory=dict)
    said: RepeatedText = field(default_factory=RepeatedText)
    has_looped: bool = False


class BreakerMonitor:
    """Applies the limits to one run.

    Each method returns every trip that its event causes, so that one which only warns hides none.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._chosen = CallLoop(limits)
        self._chosen_in_tool = CallLoop(limits)
        self._unasked: CallLoop | None = None
        self._is_model_asked = False  # since the last call that no model asked for
        self._has_chosen = False
        self._has_looped = False
        self._reads_history = False
        self._last_prompt: PromptView | None = None
        self._run_first_contexts: dict[bool, int] = {}
        self._said = RepeatedText()
        self._has_answered = False
        self._first_contexts: dict[bool, int] = {}
        self._tokens = 0
        self._cost_usd = 0.0

    @property
    def state(self) -> BreakerState:
        if self._has_looped:
            return BreakerState(first_contexts=dict(self._first_contexts), has_looped=True)
        return BreakerState(self._chosen.state(), dict(self._first_contexts), self._said)

    def resume(self, state: BreakerState, *, reads_history: bool = False) -> None:
        """Go on from the conversation's last run, for as long as this one has chosen no tool.

        With `reads_history`, what a prompt shows of earlier turns comes first, since another
        process may have served them.
        """
        if self._has_chosen:
            return
        self._chosen = CallLoop(self._limits, state.calls)
        self._reads_history = reads_history and not state.has_looped
        self._first_contexts.update(state.first_contexts)
        if not self._has_answered:
            self._said = state.said

    def on_step_start(self, step: int, elapsed_s: float | None) -> list[Finding]:
        limits, trips = self._limits, []
        if limits.max_steps is not None and step > limits.max_steps:
            detail = f"step {step} began (limit {limits.max_steps})"
            trips.append(Finding(step, "max_steps", detail))
        if limits.max_tokens is not None and self._tokens > limits.max_tokens:
            detail = f"{self._tokens:,} tokens used (limit {limits.max_tokens:,})"
            trips.append(Finding(step, "max_tokens", detail))
        # Rounded, since three steps of $0.10 add up to a little more than $0.30.
        if limits.max_cost_usd is not None and round(self._cost_usd, 12) > limits.max_cost_usd:
            detail = f"${self._cost_usd:,.4f} spent (limit ${limits.max_cost_usd:g})"
            trips.append(Finding(step, "max_cost_usd", detail))
        return trips + self.check_time(step, elapsed_s)

    def check_time(self, step: int | None, elapsed_s: float | None) -> list[Finding]:
        limit = self._limits.max_seconds
        if limit is None or elapsed_s is None or elapsed_s <= limit:
            return []
        return [Finding(step, "max_seconds", f"{elapsed_s:.1f} s passed (limit {limit:g} s)")]

    def on_prompt(self, shown: PromptView) -> None:
        """Note a prompt of the agent's own, which may show the results of its last calls."""
        self._chosen.shown(
            [each for message in since_last_reply(shown) for each in message.results]
        )
        self._is_model_asked, self._last_prompt = True, shown
        if self._unasked:
            self._unasked.begin_task(shown)

    def on_reply(self, step: Step) -> list[Finding]:
        reported = step.usage or Usage()
        self._tokens += reported.input_tokens or step.context_tokens or 0
        self._tokens += reported.output_tokens or 0
        self._cost_usd += step.cost_usd or 0.0

        crowded = crowded_window(step, self._limits)
        trips = (
            self._context_growth(step),
            Finding(step.number, "context_window", crowded) if crowded else None,
            self._repeated_text(step),
            unfinished_reply(step) if self._limits.check_finish_reason else None,
        )
        return [trip for trip in trips if trip is not None]

    def _repeated_text(self, step: Step) -> Finding | None:
        if step.decision is None:
            return None
        detail = chant(step.decision.text, self._limits)
        if not step.in_tool:
            shown = _prompt_of(step)
            if self._reads_history and not self._has_answered and not step.decision.requests:
                self._said = _said_in(shown, self._limits) or self._said
            self._has_answered = True
            self._said = self._said.after(step.decision, shown)
            detail = detail or self._said.excess(self._limits)
        self._has_looped |= detail is not None
        return Finding(step.number, "repeated_text", detail) if detail else None

    def _context_growth(self, step: Step) -> Finding | None:
        context = step.context_tokens
        if not context:
            return None
        limits = self._limits
        if limits.max_context_tokens is not None and context > limits.max_context_tokens:
            detail = f"the context is {context:,} tokens (limit {limits.max_context_tokens:,})"
            return Finding(step.number, "context_growth", detail)
        if step.in_tool:
            return None  # a tool's own prompt, such as a page to summarise, is another context
        first = self._first_contexts.setdefault(step.offers_tools, context)
        run_first = self._run_first_contexts.setdefault(step.offers_tools, context)
        if grown := self._growth(first, context, limits.max_context_growth):
            return Finding(step.number, "context_growth", grown)
        # A final answer is let through, since it is paid for and the run grows no further.
        goes_on = step.decision is not None and step.decision.requests
        if goes_on and (full := full_window(step, run_first, limits)):
            return Finding(step.number, "context_growth", full)
        if grown := self._growth(first, context, limits.warn_context_growth):
            return Finding(step.number, "context_growth", grown, only_warns=True)
        return None

    def _growth(self, first: int, context: int, limit: float | None) -> str | None:
        if limit is None or context <= max(limit * first, self._limits.context_floor_tokens):
            return None
        return (
            f"the context grew {context / first:.1f} times, from {first:,} "
            f"to {context:,} tokens (limit {limit:g} times)"
        )

    def on_tool_requests(
        self,
        step: int | None,
        calls: Sequence[LoopCall],
        shown: PromptView | None,
        *,
        in_tool: bool = False,
        continues: bool = False,
    ) -> list[Finding]:
        """Judge the calls of one reply. With `continues`, they are more of a streamed one."""
        if not in_tool and not continues:
            if self._reads_history and not self._has_chosen and shown:
                recalled = state_from_history(shown.messages, self._limits)
                self._chosen = CallLoop(self._limits, recalled) if recalled else self._chosen
            self._has_chosen = True
            self._chosen_in_tool, self._unasked = CallLoop(self._limits), None
        loop = self._chosen_in_tool if in_tool else self._chosen
        if not continues:
            if in_tool and shown:
                loop.shown(
                    [each for message in since_last_reply(shown) for each in message.results]
                )
            loop.begin_reply(shown)
        return self._findings(step, [*map(loop.add, calls), loop.end_reply()])

    def on_application_call(self, step: int | None, call: LoopCall) -> list[Finding]:
        """The application's own calls are followed apart, and only until the model next chooses.

        So a log call in each step hides no loop, and loading a profile in each turn is not one.
        """
        if self._unasked is None:
            self._unasked = CallLoop(self._limits)
            if self._last_prompt:
                self._unasked.begin_task(self._last_prompt)
        self._unasked.begin_reply(None)
        excess = self._unasked.add(call, is_retry_by_code=not self._is_model_asked)
        self._is_model_asked = False
        return self._findings(step, [excess])

    def _findings(self, step: int | None, excesses: Sequence[Excess | None]) -> list[Finding]:
        found = [
            Finding(step, each.rule, each.detail, only_warns=each.only_warns)
            for each in excesses
            if each
        ]
        self._has_looped |= any(not each.is_warning for each in found)
        return found


def _prompt_of(step: Step) -> PromptView:
    """Return a step's prompt. Where none is kept, each turn counts as new words of the user's."""
    return step.shown or PromptView((), [Message("user", (Text(str(step.turn)),))], 1, None)


def _said_in(shown: PromptView, limits: Limits) -> RepeatedText | None:
    """Return the state that the last replies in a prompt lead to, or None if it has none."""
    places = [place for place in range(shown.length) if shown.history[place].role == "assistant"]
    if not places or limits.max_text_repeats is None:
        return None
    said = RepeatedText()
    for place in places[-limits.max_text_repeats :]:
        said = said.after(shown.history[place], PromptView((), shown.history, place, None))
    return said


def find_trips(
    run: Run, limits: Limits, state: BreakerState
) -> tuple[tuple[Finding, ...], BreakerState]:
    """The first trip of each rule in a stored run, and the memory for its conversation's next."""
    watch = BreakerMonitor(limits)
    watch.resume(state)
    calls: dict[int | None, list[ToolCall]] = defaultdict(list)
    for call in run.calls:
        if call.origin != "tool":
            calls[call.step].append(call)

    trips = list(run.findings)
    for call in calls[None]:
        trips += watch.on_application_call(None, _as_call(call))
    for step in run.steps:
        trips += watch.on_step_start(step.number, seconds_between(run.started_ns, step.started_ns))
        if not step.in_tool and (step.shown or step.decision):
            watch.on_prompt(_prompt_of(step))
        trips += watch.on_reply(step)
        if step.number in calls:
            trips += _judge_calls(watch, step, calls[step.number])

    first: dict[str, Finding] = {}
    for trip in trips:
        if trip.rule not in first or (first[trip.rule].only_warns and not trip.only_warns):
            first[trip.rule] = trip
    return tuple(first.values()), watch.state


def _judge_calls(watch: BreakerMonitor, step: Step, calls: Sequence[ToolCall]) -> list[Finding]:
    # Where a model's reply was not captured, the calls that follow it stand for its choice.
    presumed = step.decision is None and step.model is not None
    chosen = [_as_call(call) for call in calls if presumed or call.origin == "model"]
    # A step drawn by hand keeps only its last reply. Its earlier calls are taken one at a time.
    earlier = max(len(chosen) - len(step.decision.requests), 0) if step.decision else 0
    replies = [[call] for call in chosen[:earlier]] + [chosen[earlier:]]
    trips = []
    for place, reply in enumerate(filter(None, replies)):
        shown = None if place else _prompt_of(step)
        trips += watch.on_tool_requests(step.number, reply, shown, in_tool=step.in_tool)
    for call in calls:
        if not presumed and call.origin != "model":
            trips += watch.on_application_call(step.number, _as_call(call))
    return trips


def _as_call(call: ToolCall) -> LoopCall:
    return LoopCall(call.tool, call.arguments, call.call_id, call.result, bool(call.failed))
