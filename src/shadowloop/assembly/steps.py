"""One run's spans to its steps and tool calls. Without a step span, each model call is a step."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from shadowloop.assembly.ledger import Ledger
from shadowloop.assembly.observations import ModelSeen, Observation, ToolSeen
from shadowloop.records.messages import Usage
from shadowloop.records.runs import Run, Step, ToolCall, seconds_between


def build_steps(
    members: Sequence[Observation], *, stopped: bool
) -> tuple[tuple[Step, ...], tuple[ToolCall, ...]]:
    """`members` are in order of their start."""
    numbers: dict[int | str, int] = {}
    spans_of: dict[int, list[Observation]] = defaultdict(list)
    ledger = Ledger()
    for span in members:
        seen = span.seen
        number: int | None
        if isinstance(seen, ToolSeen) and span.step is None:
            number = len(numbers) or None
        else:
            number = numbers.setdefault(span.step or span.span_id, len(numbers) + 1)

        if isinstance(seen, ToolSeen):
            number = ledger.executed(number, span, seen)
        elif isinstance(seen, ModelSeen) and number is not None:
            for result in seen.context.results if seen.context else ():
                ledger.answered(result)
            for request in seen.decision.requests if seen.decision else ():
                ledger.requested(number, request)
            for result in seen.decision.results if seen.decision else ():
                ledger.answered(result)  # of a hosted tool, which the provider has run
        if number is not None:
            spans_of[number].append(span)
    steps = tuple(_step(number, spans) for number, spans in sorted(spans_of.items()))
    return steps, ledger.calls(stopped=stopped)


def time_range(spans: Iterable[Observation]) -> tuple[int | None, int | None]:
    first = last = None
    for span in spans:
        start, end = span.start_ns, span.end_ns
        if start and (first is None or start < first):
            first = start
        if end and (last is None or end > last):
            last = end
    return first, last


def _step(number: int, spans: list[Observation]) -> Step:
    """A step drawn by hand may hold several model calls. All are paid for; the last decides."""
    started_ns, ended_ns = time_range(spans)
    duration_s = seconds_between(started_ns, ended_ns)
    models = [(span, span.seen) for span in spans if isinstance(span.seen, ModelSeen)]
    if not models:
        return Step(number, spans[0].span_id, started_ns=started_ns, duration_s=duration_s)

    span, last = models[-1]
    reported = last.usage.input_tokens if last.usage else None
    estimated = last.context.estimated_tokens if last.context else None
    if len(models) == 1:
        usage, cost_usd = last.usage, last.cost_usd if last.usage else None
        model_s = seconds_between(span.start_ns, span.end_ns)
    else:
        metered = [seen for _, seen in models if seen.usage]
        usage = total_usage([seen.usage for seen in metered if seen.usage])
        cost_usd = known_total([seen.cost_usd for seen in metered])
        model_s = seconds_between(*time_range(span for span, _ in models))
    cut_short = span.status == "error" or (span.status != "ok" and last.finish_reason is None)
    return Step(
        number=number,
        step_id=span.span_id,
        turn=last.context.user_messages if last.context else None,
        model=last.model,
        started_ns=started_ns,
        duration_s=duration_s,
        model_s=model_s,
        first_chunk_s=last.first_chunk_s,
        usage=usage,
        context_tokens=estimated if reported is None else reported,
        tokens_estimated=reported is None and estimated is not None,
        offers_tools=last.context is not None and last.context.offers_tools,
        in_tool=span.in_tool,
        finish_reason=last.finish_reason,
        cost_usd=cost_usd,
        error=span.error if cut_short else None,
        decision=last.decision,
        prompt=last.prompt,
        node=last.node,
        link=last.link,
        shown=last.context.shown if last.context else None,
    )


def known_total(parts: Sequence[float | None]) -> float | None:
    """Return the sum, which is unknown if any part is: a step with no price is not free."""
    return sum(filter(None, parts), 0.0) if parts and None not in parts else None


def run_cost(run: Run) -> float | None:
    """Return the cost of the run's model calls, and of side calls such as embeddings."""
    return known_total([*(step.cost_usd for step in _billed_steps(run)), *run.side_costs_usd])


def run_tokens(run: Run) -> tuple[int | None, int | None]:
    """Return the run's input and output tokens. Each is unknown if it is for any model call."""
    usages = [step.usage or Usage() for step in _billed_steps(run)]
    inputs = known_total([usage.input_tokens for usage in usages])
    outputs = known_total([usage.output_tokens for usage in usages])
    return None if inputs is None else int(inputs), None if outputs is None else int(outputs)


def _billed_steps(run: Run) -> list[Step]:
    """Return the steps that report usage, and those in which a model answered without it.

    A greeting that has no usage is taken to be a fixed text.
    """
    return [
        step
        for step in run.steps
        if step.usage
        or (step.turn != 0 and step.error is None and (step.decision or step.finish_reason))
    ]


def total_usage(usages: Sequence[Usage]) -> Usage | None:
    if len(usages) < 2:
        return usages[0] if usages else None
    inputs = [usage.input_tokens for usage in usages if usage.input_tokens is not None]
    outputs = [usage.output_tokens for usage in usages if usage.output_tokens is not None]
    reasoning = [usage.reasoning_tokens for usage in usages if usage.reasoning_tokens is not None]
    return Usage(
        reasoning_tokens=sum(reasoning) if reasoning else None,
        input_tokens=sum(inputs) if inputs else None,
        output_tokens=sum(outputs) if outputs else None,
        cache_read_tokens=sum(usage.cache_read_tokens for usage in usages),
        cache_write_tokens=sum(usage.cache_write_tokens for usage in usages),
    )
