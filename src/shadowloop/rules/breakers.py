"""The breaker rules. The SDK feeds them a run as it happens; assembly feeds them a stored one."""

from collections import defaultdict
from dataclasses import dataclass

from shadowloop.records.limits import Limits
from shadowloop.records.messages import Usage
from shadowloop.records.runs import Finding, Run, ToolCall, seconds_between
from shadowloop.rules.repeats import Repeats


@dataclass(frozen=True, slots=True)
class Memory:
    """What one run of a conversation hands to the next."""

    repeats: Repeats = Repeats()  # noqa: RUF009
    first_context_tokens: int | None = None


class Watch:
    """Applies the limits to one run. Each method returns the trip that its event causes, if any."""

    def __init__(self, limits: Limits, memory: Memory) -> None:
        self._limits = limits
        self._repeats = memory.repeats
        self._first_context = memory.first_context_tokens
        self._tokens = 0

    @property
    def memory(self) -> Memory:
        return Memory(self._repeats, self._first_context)

    def step_starts(self, step: int, elapsed_s: float | None) -> Finding | None:
        limits = self._limits
        if limits.max_steps is not None and step > limits.max_steps:
            return Finding(step, "max_steps", f"step {step} began (limit {limits.max_steps})")
        if limits.max_tokens is not None and self._tokens > limits.max_tokens:
            detail = f"{self._tokens:,} tokens used (limit {limits.max_tokens:,})"
            return Finding(step, "max_tokens", detail)
        return self.time_passes(step, elapsed_s)

    def time_passes(self, step: int | None, elapsed_s: float | None) -> Finding | None:
        limit = self._limits.max_seconds
        if limit is None or elapsed_s is None or elapsed_s <= limit:
            return None
        return Finding(step, "max_seconds", f"{elapsed_s:.1f} s passed (limit {limit:g} s)")

    def model_answers(self, step: int, context: int | None, usage: Usage | None) -> Finding | None:
        """`context` is the prompt's size: reported, or else estimated."""
        reported = usage or Usage()
        self._tokens += (reported.input_tokens or context or 0) + (reported.output_tokens or 0)
        if not context:
            return None
        if self._first_context is None:
            self._first_context = context

        limits = self._limits
        if limits.max_context_tokens is not None and context > limits.max_context_tokens:
            detail = f"the context is {context:,} tokens (limit {limits.max_context_tokens:,})"
            return Finding(step, "context_growth", detail)
        growth = context / self._first_context
        limit = limits.max_context_growth
        if limit is not None and growth > limit and context > limits.context_floor_tokens:
            detail = (
                f"the context grew {growth:.1f} times, from {self._first_context:,} "
                f"to {context:,} tokens (limit {limit:g} times)"
            )
            return Finding(step, "context_growth", detail)
        return None

    def tool_chosen(self, step: int | None, tool: str, arguments: str | None) -> Finding | None:
        self._repeats = self._repeats.after(tool, arguments, self._limits)
        detail = self._repeats.excess(self._limits)
        return Finding(step, "repeated_call", detail) if detail else None


def find_trips(run: Run, limits: Limits, memory: Memory) -> tuple[tuple[Finding, ...], Memory]:
    """The first trip of each rule in a stored run, and the memory for its conversation's next."""
    watch = Watch(limits, memory)
    calls: dict[int | None, list[ToolCall]] = defaultdict(list)
    for call in run.calls:
        calls[call.step].append(call)

    trips = [watch.tool_chosen(None, call.tool, call.arguments) for call in calls[None]]
    for step in run.steps:
        number = step.number
        trips.append(watch.step_starts(number, seconds_between(run.started_ns, step.started_ns)))
        trips.append(watch.model_answers(number, step.context_tokens, step.usage))
        trips.extend(watch.tool_chosen(number, call.tool, call.arguments) for call in calls[number])

    first: dict[str, Finding] = {}
    for trip in (*run.findings, *trips):
        if trip is not None:
            first.setdefault(trip.rule, trip)
    return tuple(first.values()), watch.memory
