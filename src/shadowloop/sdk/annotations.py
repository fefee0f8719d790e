"""`annotate`, `decision` and `step`: what only the application knows about its runs."""

import copy
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from typing import Any

from opentelemetry import context as otel
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import Tracer
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from shadowloop.records import attributes
from shadowloop.records.attributes import CORRECTION, DECISION_SPAN, TIMES
from shadowloop.records.settings import read_switch
from shadowloop.sdk.breaker import BreakerTripped
from shadowloop.sdk.decorators import warn_outside_run
from shadowloop.sdk.errors import never_raises, warn_once
from shadowloop.sdk.export.redaction import masked_attributes
from shadowloop.sdk.settings import settings
from shadowloop.sdk.tracing.context import protect_context_from_gc, scope_variable
from shadowloop.sdk.tracing.run import OpenRun, OpenStep, Scope, current_scope, open_scope
from shadowloop.sdk.tracing.snapshots import Snapshot

MAX_LABEL_CHARS = 1_000


def annotate(
    *,
    case: object = None,
    conversation: object = None,
    success: bool | None = None,
    trial: int | None = None,
    context: object = None,
    **labels: object,
) -> None:
    """Add to the current run what only your application knows about it.

    Call it anywhere inside a run, as often as you like. None leaves a value as it was. Ids and
    labels are stored as text, and cut at 1,000 characters.

    Args:
        case: The id of the task, such as a ticket number. It links runs of the same task to each
            other, and to an operator's `decision`.
        conversation: The id that joins the turns of a chat. Give it before the first model call, so
            that the breaker knows the earlier turns.
        success: Whether the run achieved its goal.
        trial: The number of this attempt, when one case is run several times.
        context: Whatever else a candidate needs for this turn, such as the customer's id. It is
            recorded as JSON, and comes back as `Turn.context`.
        **labels: Any other values to group runs by.

    Example:
        sl.annotate(conversation=chat.id, context={"customer": customer.id}, plan="pro")
    """
    _annotate(
        {attributes.CASE: case, attributes.CONVERSATION: conversation},
        success,
        trial,
        context,
        labels,
    )


def decision(
    *,
    agent: str,
    case: object,
    tool: str | None,
    arguments: object = None,
    times: int = 1,
    correction: int = 0,
) -> None:
    """Record an action that a human operator took, so that an agent can be compared with it.

    Call it at any time and from any process. It is exported as a span, and is never sampled out.
    Recording the same action again changes nothing.

    Args:
        agent: The name of the agent to compare with the operator.
        case: The id that the agent's run gave to `annotate(case=...)`.
        tool: The tool that corresponds to the action, or None if the operator did nothing.
        arguments: The action's arguments. Without them, only the tool is compared.
        times: How often the operator took this same action.
        correction: A revision number. A higher one replaces everything that was recorded for the
            case under lower ones.

    Example:
        sl.decision(agent="support", case="T-17", tool="refund", arguments={"amount": 20})
    """
    _export_decision(agent, case, tool, arguments, times, correction)


@contextmanager
def step() -> Iterator[None]:
    """Group all the model calls and tool calls inside a `with` block into one step.

    Without it, each model call begins a new step.

    Raises:
        BreakerTripped: The run's breaker does not allow another step.

    Example:
        with sl.step():
            draft = chat(model=MODEL, messages=history)
            review = chat(model=MODEL, messages=review_prompt(draft))
    """
    outer = open_scope()
    if outer is None:
        warn_outside_run("step")
        yield
        return
    opened = _open_step(outer.run)
    if opened is None:
        outer.run.raise_if_tripped()
        yield
        return

    # This does not use reset tokens, because the block may span a `yield` and so end in another
    # task than it began in.
    inner, outer_context = Scope(outer.run, opened), otel.get_current()
    scope_variable.set(inner)
    otel.attach(trace.set_span_in_context(opened.span))
    try:
        yield
    except GeneratorExit:
        protect_context_from_gc()
        raise
    finally:
        if current_scope() is inner:
            scope_variable.set(outer)
            otel.attach(outer_context)
        _close_step(outer.run, opened)


@never_raises
def _annotate(
    names: Mapping[str, object],
    success: object,
    trial: Any,
    context: object,
    labels: Mapping[str, object],
) -> None:
    scope = open_scope()
    if scope is None:
        warn_outside_run("annotate")
        return
    values: dict[str, object] = dict(_as_text(names))
    if success is not None:
        succeeded = read_switch(success) if isinstance(success, str) else bool(success)
        if succeeded is None:
            warn_once("annotate(success=) takes True or False, so other text was left out.")
        else:
            values[attributes.SUCCESS] = succeeded
    if trial is not None:
        values[attributes.TRIAL] = int(trial)
    if context is not None and settings.capture_content:
        values[attributes.CONTEXT] = Snapshot().json(context)
    scope.run.annotate(values, _as_text(labels))


def _as_text(values: Mapping[str, object]) -> dict[str, str]:
    return {name: label_text(value) for name, value in values.items() if value is not None}


def label_text(value: object) -> str:
    """Return an id or a label as it is stored."""
    if isinstance(value, Enum):
        value = value.value
    is_json = isinstance(value, (bool, dict, list))
    return Snapshot(MAX_LABEL_CHARS).text(value if is_json else str(value))


@never_raises
def _export_decision(
    agent: str, case: object, tool: str | None, arguments: object, times: int, correction: int
) -> None:
    names = {attributes.AGENT_NAME: agent, attributes.CASE: case, attributes.TOOL_NAME: tool or ""}
    values: dict[str, str | int] = {TIMES: int(times), CORRECTION: int(correction)}
    values.update({key: _id_text(value) for key, value in names.items() if value is not None})
    if arguments is not None and settings.capture_content:
        values[attributes.TOOL_ARGUMENTS] = Snapshot().text(arguments)
    export_unsampled(DECISION_SPAN, values)


def export_unsampled(name: str, values: Mapping[str, Any], at_ns: int | None = None) -> None:
    """Export a span in a trace of its own, whatever the sampler says.

    A sampler that dropped some of a case's actions would make the rest look like all of them, and
    one that dropped feedback would leave a recorded run without its outcome.
    """
    if settings.has_other_processor:
        values = masked_attributes(values, settings.masker)
    tracer = copy.copy(settings.tracer)
    if isinstance(tracer, Tracer):
        tracer.sampler = ALWAYS_ON
    tracer.start_span(name, Context(), attributes=values, start_time=at_ns).end()


def _id_text(value: object) -> str:
    return Snapshot(MAX_LABEL_CHARS).text(str(value.value if isinstance(value, Enum) else value))


@never_raises
def _open_step(run: OpenRun) -> OpenStep | None:
    try:
        return run.open_step(is_manual=True)
    except BreakerTripped:
        return None


@never_raises
def _close_step(run: OpenRun, opened: OpenStep) -> None:
    if run.step is opened:
        run.step = None
    opened.last_active_ns = time.time_ns()
    opened.close()
