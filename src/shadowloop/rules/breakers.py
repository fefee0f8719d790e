"""The breaker rules. The SDK feeds them a run as it happens; assembly feeds them a stored one."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from shadowloop.records.limits import Limits
from shadowloop.records.messages import Usage
from shadowloop.records.runs import Finding, Run, Step, ToolCall, seconds_between
from shadowloop.rules.finish_reasons import unfinished_reply
from shadowloop.rules.repeated_text import Said, chant
from shadowloop.rules.repeats import Repeats
from shadowloop.rules.windows import crowded_window


@dataclass(frozen=True, slots=True)
class Memory:
    """What one run of a conversation hands to the next.

    `first_contexts` is keyed by whether the prompt offered tools, so that a small call to a
    router or a classifier is not taken for the start of the agent's own context.
    """

    repeats: Repeats = field(default_factory=Repeats)
    first_contexts: Mapping[bool, int] = field(default_factory=dict)
    said: Said = field(default_factory=Said)


class Watch:
    """Applies the limits to one run.

    Each method returns every trip that its event causes, so that one which only warns hides none.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._chosen = Repeats()
        self._unasked = Repeats()
        self._said = Said()
        self._has_answered = False
        self._first_contexts: dict[bool, int] = {}
        self._tokens = 0
        self._cost_usd = 0.0

    @property
    def memory(self) -> Memory:
        return Memory(self._chosen, dict(self._first_contexts), self._said)

    def resume(self, memory: Memory) -> None:
        self._chosen = memory.repeats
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
            self._has_answered = True
            self._said = self._said.after(step.decision, self._limits)
            detail = detail or self._said.excess(self._limits)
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
        limit = limits.max_context_growth
        if limit is not None and context > max(limit * first, limits.context_floor_tokens):
            detail = (
                f"the context grew {context / first:.1f} times, from {first:,} "
                f"to {context:,} tokens (limit {limit:g} times)"
            )
            return Finding(step.number, "context_growth", detail)
        return None

    def tool_chosen(self, step: int | None, tool: str, arguments: str | None) -> list[Finding]:
        self._chosen = self._chosen.after(tool, arguments, self._limits)
        self._unasked = Repeats()
        return self._repeated(step, self._chosen)

    def tool_called_unasked(
        self, step: int | None, tool: str, arguments: str | None
    ) -> list[Finding]:
        """The application's own calls are followed apart, and only until the model next chooses.

        So a log call in each step hides no loop, and loading a profile in each turn is not one.
        """
        self._unasked = self._unasked.after(tool, arguments, self._limits)
        return self._repeated(step, self._unasked)

    def _repeated(self, step: int | None, repeats: Repeats) -> list[Finding]:
        detail = repeats.excess(self._limits)
        return [Finding(step, "repeated_call", detail)] if detail else []


def find_trips(run: Run, limits: Limits, memory: Memory) -> tuple[tuple[Finding, ...], Memory]:
    """The first trip of each rule in a stored run, and the memory for its conversation's next."""
    watch = Watch(limits)
    watch.resume(memory)
    calls: dict[int | None, list[ToolCall]] = defaultdict(list)
    for call in run.calls:
        if call.origin != "tool":
            calls[call.step].append(call)

    def judge(call: ToolCall, by_model: bool) -> list[Finding]:
        rule = watch.tool_chosen if by_model else watch.tool_called_unasked
        return rule(call.step, call.tool, call.arguments)

    trips = list(run.findings)
    for call in calls[None]:
        trips += judge(call, by_model=False)
    for step in run.steps:
        trips += watch.step_starts(step.number, seconds_between(run.started_ns, step.started_ns))
        trips += watch.model_answers(step)
        # Where a model's reply was not captured, the calls that follow it stand for its choice.
        presumed = step.decision is None and step.model is not None
        for call in calls[step.number]:
            trips += judge(call, presumed or call.origin == "model")

    first: dict[str, Finding] = {}
    for trip in trips:
        first.setdefault(trip.rule, trip)
    return tuple(first.values()), watch.memory
