"""Application of all the breaker rules to a run.

The SDK drives a `BreakerMonitor` while a run is live, and the server calls `find_trips` on a stored
one. A trip is a finding which says that a limit was exceeded.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from shadowloop.records.limits import Limits
from shadowloop.records.messages import Message, PromptView, Text, Usage
from shadowloop.records.runs import Finding, Run, Step, ToolCall, seconds_between
from shadowloop.rules.breakers.call_loops import (
    LoopCall,
    LoopDetector,
    LoopState,
    since_last_reply,
    state_from_history,
)
from shadowloop.rules.breakers.repeats import LimitExceeded
from shadowloop.rules.breakers.replies import (
    RepeatedText,
    describe_full_window,
    describe_repeated_passage,
    describe_window_share,
    unfinished_reply,
)


@dataclass(frozen=True, slots=True)
class BreakerState:
    """The state that one run of a conversation passes to the next."""

    calls: LoopState = field(default_factory=LoopState)
    first_contexts: Mapping[bool, int] = field(default_factory=dict)
    """The tokens in the first prompt, keyed by whether it offered tools.

    A small call to a router or a classifier is then not taken for the start of the agent's context.
    """
    repeated_text: RepeatedText = field(default_factory=RepeatedText)
    has_looped: bool = False
    """Whether the last run looped.

    Counting then restarts, so that one trip does not stop every later turn.
    """


class BreakerMonitor:
    """Applies the limits to one run.

    Each method returns every trip that its event causes, so that a warning never hides a stop.
    Three sequences of calls are checked separately: those of the agent's model, those of a model
    inside a tool, and those that the application makes itself.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._model_calls = LoopDetector(limits)
        self._nested_calls = LoopDetector(limits)
        self._application_calls: LoopDetector | None = None
        self._is_model_asked = False  # It is reset by each call that the application makes.
        self._has_chosen = False
        self._has_looped = False
        self._reads_history = False
        self._last_prompt: PromptView | None = None
        self._run_first_contexts: dict[bool, int] = {}
        self._text_repeats = RepeatedText()
        self._turn: int | None = None
        self._replies_in_turn = 0
        self._has_answered = False
        self._first_contexts: dict[bool, int] = {}
        self._tokens = 0
        self._cost_usd = 0.0

    @property
    def state(self) -> BreakerState:
        """The state to pass to the conversation's next run."""
        if self._has_looped:
            return BreakerState(first_contexts=dict(self._first_contexts), has_looped=True)
        return BreakerState(
            self._model_calls.state(), dict(self._first_contexts), self._text_repeats
        )

    def resume(self, state: BreakerState, *, reads_history: bool = False) -> None:
        """Continue from the conversation's last run, unless this run has already chosen a tool.

        With `reads_history`, the earlier turns in a prompt take precedence over `state`, since
        another process may have served them.
        """
        if self._has_chosen:
            return
        self._model_calls = LoopDetector(self._limits, state.calls)
        self._reads_history = reads_history and not state.has_looped
        self._first_contexts.update(state.first_contexts)
        if not self._has_answered:
            self._text_repeats = state.repeated_text

    def on_step_start(self, step: int, elapsed_s: float | None) -> list[Finding]:
        """Check the limits on steps, tokens, cost and time before a step begins."""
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
        """Check the limit on the run's duration."""
        limit = self._limits.max_seconds
        if limit is None or elapsed_s is None or elapsed_s <= limit:
            return []
        return [Finding(step, "max_seconds", f"{elapsed_s:.1f} s passed (limit {limit:g} s)")]

    def on_prompt(self, prompt: PromptView) -> None:
        """Record a prompt of the agent's own, which may show the results of its last calls."""
        self._model_calls.add_results(
            [result for message in since_last_reply(prompt) for result in message.results]
        )
        self._is_model_asked, self._last_prompt = True, prompt
        if self._application_calls:
            self._application_calls.begin_task(prompt)

    def on_reply(self, step: Step) -> list[Finding]:
        """Add a reply's usage to the totals, and check its context, text and finish reason."""
        reported = step.usage or Usage()
        self._tokens += reported.input_tokens or step.context_tokens or 0
        self._tokens += reported.output_tokens or 0
        self._cost_usd += step.cost_usd or 0.0

        window_share = describe_window_share(step, self._limits)
        trips = (
            self._check_context_growth(step),
            Finding(step.number, "context_window", window_share) if window_share else None,
            self._check_repeated_text(step),
            unfinished_reply(step) if self._limits.check_finish_reason else None,
        )
        return [trip for trip in trips if trip is not None]

    def _check_repeated_text(self, step: Step) -> Finding | None:
        if step.decision is None:
            return None
        detail = describe_repeated_passage(step.decision.text, self._limits)
        if not step.in_tool:
            prompt = _prompt_of(step)
            if self._reads_history and not self._has_answered and not step.decision.requests:
                self._text_repeats = _text_repeats_in(prompt, self._limits) or self._text_repeats
            self._has_answered = True
            self._text_repeats = self._text_repeats.after(step.decision, prompt)
            self._replies_in_turn = self._replies_in_turn + 1 if step.turn == self._turn else 1
            self._turn = step.turn
            repeat = self._text_repeats.excess(self._limits)
            spans_turns = self._replies_in_turn <= (self._limits.max_text_repeats or 0)
            if repeat and spans_turns and not detail:
                # A user who sends the same words again and again may rightly get the same answer.
                return Finding(step.number, "repeated_text", repeat, only_warns=True)
            detail = detail or repeat
        self._has_looped |= detail is not None
        return Finding(step.number, "repeated_text", detail) if detail else None

    def _check_context_growth(self, step: Step) -> Finding | None:
        context = step.context_tokens
        if not context:
            return None
        limits = self._limits
        if limits.max_context_tokens is not None and context > limits.max_context_tokens:
            detail = f"the context is {context:,} tokens (limit {limits.max_context_tokens:,})"
            return Finding(step.number, "context_growth", detail)
        if step.in_tool:
            return None  # A tool's own prompt, such as a page to summarise, is another context.
        first = self._first_contexts.setdefault(step.offers_tools, context)
        run_first = self._run_first_contexts.setdefault(step.offers_tools, context)
        if grown := self._describe_growth(first, context, limits.max_context_growth):
            return Finding(step.number, "context_growth", grown)
        # A final answer is let through, since it is paid for and the run grows no further.
        calls_tools = step.decision is not None and step.decision.requests
        if calls_tools and (full := describe_full_window(step, run_first, limits)):
            return Finding(step.number, "context_growth", full)
        if grown := self._describe_growth(first, context, limits.warn_context_growth):
            return Finding(step.number, "context_growth", grown, only_warns=True)
        return None

    def _describe_growth(self, first: int, context: int, limit: float | None) -> str | None:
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
        prompt: PromptView | None,
        *,
        in_tool: bool = False,
        continues: bool = False,
    ) -> list[Finding]:
        """Check the calls of one reply.

        With `continues`, they are further calls of a streamed reply.
        """
        if not in_tool and not continues:
            if self._reads_history and not self._has_chosen and prompt:
                recalled = state_from_history(prompt.messages, self._limits)
                self._model_calls = (
                    LoopDetector(self._limits, recalled) if recalled else self._model_calls
                )
            self._has_chosen = True
            self._nested_calls, self._application_calls = LoopDetector(self._limits), None
        loop = self._nested_calls if in_tool else self._model_calls
        if not continues:
            if in_tool and prompt:
                loop.add_results(
                    [result for message in since_last_reply(prompt) for result in message.results]
                )
            loop.begin_reply(prompt)
        return self._findings(step, [*map(loop.add, calls), loop.end_reply()])

    def on_application_call(self, step: int | None, call: LoopCall) -> list[Finding]:
        """Check a call that no model requested.

        These calls are counted separately, and only until the model next chooses a tool. A log call
        in each step therefore hides no loop, and loading a profile in each turn is not one.
        """
        if self._application_calls is None:
            self._application_calls = LoopDetector(self._limits)
            if self._last_prompt:
                self._application_calls.begin_task(self._last_prompt)
        self._application_calls.begin_reply(None)
        excess = self._application_calls.add(call, is_retry_by_code=not self._is_model_asked)
        self._is_model_asked = False
        return self._findings(step, [excess])

    def _findings(
        self, step: int | None, excesses: Sequence[LimitExceeded | None]
    ) -> list[Finding]:
        found = [
            Finding(step, excess.rule, excess.detail, only_warns=excess.only_warns)
            for excess in excesses
            if excess
        ]
        self._has_looped |= any(not finding.is_warning for finding in found)
        return found


def find_trips(
    run: Run, limits: Limits, state: BreakerState
) -> tuple[tuple[Finding, ...], BreakerState]:
    """Return the first trip of each rule in a stored run, and the state for the next run."""
    monitor = BreakerMonitor(limits)
    monitor.resume(state)
    calls: dict[int | None, list[ToolCall]] = defaultdict(list)
    for call in run.calls:
        if call.origin != "tool":
            calls[call.step].append(call)

    trips = list(run.findings)
    for call in calls[None]:
        trips += monitor.on_application_call(None, _as_loop_call(call))
    for step in run.steps:
        trips += monitor.on_step_start(
            step.number, seconds_between(run.started_ns, step.started_ns)
        )
        if not step.in_tool and (step.prompt_view or step.decision):
            monitor.on_prompt(_prompt_of(step))
        trips += monitor.on_reply(step)
        if step.number in calls:
            trips += _check_calls(monitor, step, calls[step.number])

    first: dict[str, Finding] = {}
    for trip in trips:
        if trip.rule not in first or (first[trip.rule].only_warns and not trip.only_warns):
            first[trip.rule] = trip
    return tuple(first.values()), monitor.state


def _prompt_of(step: Step) -> PromptView:
    """Return a step's prompt. If none was kept, each turn counts as a new message from the user."""
    return step.prompt_view or PromptView((), [Message("user", (Text(str(step.turn)),))], 1, None)


def _text_repeats_in(prompt: PromptView, limits: Limits) -> RepeatedText | None:
    """Return the state that the last replies in a prompt lead to, or None if it has none."""
    indexes = [index for index in range(prompt.length) if prompt.history[index].role == "assistant"]
    if not indexes or limits.max_text_repeats is None:
        return None
    repeated_text = RepeatedText()
    for index in indexes[-limits.max_text_repeats :]:
        repeated_text = repeated_text.after(
            prompt.history[index], PromptView((), prompt.history, index, None)
        )
    return repeated_text


def _check_calls(monitor: BreakerMonitor, step: Step, calls: Sequence[ToolCall]) -> list[Finding]:
    # Where a model's reply was not captured, the calls that follow it stand for its choice.
    presumed = step.decision is None and step.model is not None
    chosen = [_as_loop_call(call) for call in calls if presumed or call.origin == "model"]
    # A step drawn by hand keeps only its last reply. Its earlier calls are taken one at a time.
    earlier = max(len(chosen) - len(step.decision.requests), 0) if step.decision else 0
    replies = [[call] for call in chosen[:earlier]] + [chosen[earlier:]]
    trips = []
    for index, reply in enumerate(filter(None, replies)):
        prompt = None if index else _prompt_of(step)
        trips += monitor.on_tool_requests(step.number, reply, prompt, in_tool=step.in_tool)
    for call in calls:
        if not presumed and call.origin != "model":
            trips += monitor.on_application_call(step.number, _as_loop_call(call))
    return trips


def _as_loop_call(call: ToolCall) -> LoopCall:
    return LoopCall(call.tool, call.arguments, call.call_id, call.result, bool(call.failed))
