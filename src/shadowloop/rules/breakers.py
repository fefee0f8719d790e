"""The breaker rules. The SDK feeds them a run as it happens; assembly feeds them a stored one."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from shadowloop.records.limits import Limits
from shadowloop.records.messages import Message, Shown, Text, Usage
from shadowloop.records.runs import Finding, Run, Step, ToolCall, seconds_between
from shadowloop.rules.call_loops import Call, CallLoop, LoopState, state_from_history
from shadowloop.rules.finish_reasons import unfinished_reply
from shadowloop.rules.prompt_tail import since_last_reply
from shadowloop.rules.repeated_text import Said, chant
from shadowloop.rules.repeats import Excess
from shadowloop.rules.windows import crowded_window, full_window


@dataclass(frozen=True, slots=True)
class Memory:
    """What one run of a conversation hands to the next.

    `first_contexts` is keyed by whether the prompt offered tools, so that a small call to a
    router or a classifier is not taken for the start of the agent's own context. After a run that
    `has_looped`, counting starts afresh, so that one trip does not stop every later turn.
    """

    calls: LoopState = field(default_factory=LoopState)
    first_contexts: Mapping[bool, int] = field(default_factory=dict)
    said: Said = field(default_factory=Said)
    has_looped: bool = False


class Watch:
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
        self._last_prompt: Shown | None = None
        self._run_first_contexts: dict[bool, int] = {}
        self._said = Said()
        self._has_answered = False
        self._first_contexts: dict[bool, int] = {}
        self._tokens = 0
        self._cost_usd = 0.0

    @property
    def memory(self) -> Memory:
        if self._has_looped:
            return Memory(first_contexts=dict(self._first_contexts), has_looped=True)
        return Memory(self._chosen.state(), dict(self._first_contexts), self._said)

    def resume(self, memory: Memory, *, reads_history: bool = False) -> None:
        """Go on from the conversation's last run, for as long as this one has chosen no tool.

        With `reads_history`, what a prompt shows of earlier turns comes first, since another
        process may have served them.
        """
        if self._has_chosen:
            return
        self._chosen = CallLoop(self._limits, memory.calls)
        self._reads_history = reads_history and not memory.has_looped
        self._first_contexts.update(memory.first_contexts)
        if not self._has_answered:
            self._said = memory.said

    def step_starts(self, step: int, elapsed_s: float | None) -> list[Finding]:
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
        return trips + self.time_passes(step, elapsed_s)

    def time_passes(self, step: int | None, elapsed_s: float | None) -> list[Finding]:
        limit = self._limits.max_seconds
        if limit is None or elapsed_s is None or elapsed_s <= limit:
            return []
        return [Finding(step, "max_seconds", f"{elapsed_s:.1f} s passed (limit {limit:g} s)")]

    def model_asked(self, shown: Shown) -> None:
        """Note a prompt of the agent's own, which may show the results of its last calls."""
        self._chosen.shown(
            [each for message in since_last_reply(shown) for each in message.results]
        )
        self._is_model_asked, self._last_prompt = True, shown
        if self._unasked:
            self._unasked.begin_task(shown)

    def model_answers(self, step: Step) -> list[Finding]:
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

    def tools_chosen(
        self,
        step: int | None,
        calls: Sequence[Call],
        shown: Shown | None,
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

    def tool_called_unasked(self, step: int | None, call: Call) -> list[Finding]:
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


def _prompt_of(step: Step) -> Shown:
    """Return a step's prompt. Where none is kept, each turn counts as new words of the user's."""
    return step.shown or Shown((), [Message("user", (Text(str(step.turn)),))], 1, None)


def _said_in(shown: Shown, limits: Limits) -> Said | None:
    """Return the state that the last replies in a prompt lead to, or None if it has none."""
    places = [place for place in range(shown.length) if shown.history[place].role == "assistant"]
    if not places or limits.max_text_repeats is None:
        return None
    said = Said()
    for place in places[-limits.max_text_repeats :]:
        said = said.after(shown.history[place], Shown((), shown.history, place, None))
    return said


def find_trips(run: Run, limits: Limits, memory: Memory) -> tuple[tuple[Finding, ...], Memory]:
    """The first trip of each rule in a stored run, and the memory for its conversation's next."""
    watch = Watch(limits)
    watch.resume(memory)
    calls: dict[int | None, list[ToolCall]] = defaultdict(list)
    for call in run.calls:
        if call.origin != "tool":
            calls[call.step].append(call)

    trips = list(run.findings)
    for call in calls[None]:
        trips += watch.tool_called_unasked(None, _as_call(call))
    for step in run.steps:
        trips += watch.step_starts(step.number, seconds_between(run.started_ns, step.started_ns))
        if not step.in_tool and (step.shown or step.decision):
            watch.model_asked(_prompt_of(step))
        trips += watch.model_answers(step)
        if step.number in calls:
            trips += _judge_calls(watch, step, calls[step.number])

    first: dict[str, Finding] = {}
    for trip in trips:
        if trip.rule not in first or (first[trip.rule].only_warns and not trip.only_warns):
            first[trip.rule] = trip
    return tuple(first.values()), watch.memory


def _judge_calls(watch: Watch, step: Step, calls: Sequence[ToolCall]) -> list[Finding]:
    # Where a model's reply was not captured, the calls that follow it stand for its choice.
    presumed = step.decision is None and step.model is not None
    chosen = [_as_call(call) for call in calls if presumed or call.origin == "model"]
    # A step drawn by hand keeps only its last reply. Its earlier calls are taken one at a time.
    earlier = max(len(chosen) - len(step.decision.requests), 0) if step.decision else 0
    replies = [[call] for call in chosen[:earlier]] + [chosen[earlier:]]
    trips = []
    for place, reply in enumerate(filter(None, replies)):
        shown = None if place else _prompt_of(step)
        trips += watch.tools_chosen(step.number, reply, shown, in_tool=step.in_tool)
    for call in calls:
        if not presumed and call.origin != "model":
            trips += watch.tool_called_unasked(step.number, _as_call(call))
    return trips


def _as_call(call: ToolCall) -> Call:
    return Call(call.tool, call.arguments, call.call_id, call.result, bool(call.failed))
