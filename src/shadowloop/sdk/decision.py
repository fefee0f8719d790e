"""`decision`: what a human operator did in a case."""

import copy
from enum import Enum

from opentelemetry.context import Context
from opentelemetry.sdk.trace import Tracer
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from shadowloop.records import attributes
from shadowloop.records.decisions import CORRECTION, DECISION_SPAN, TIMES
from shadowloop.sdk.annotate import MAX_NAME
from shadowloop.sdk.boundary import guarded
from shadowloop.sdk.settings import settings
from shadowloop.sdk.snapshots import Snapshot


def decision(
    *,
    agent: str,
    case: object,
    tool: str | None,
    arguments: object = None,
    times: int = 1,
    correction: int = 0,
) -> None:
    """Record an operator's action, at any time and from any process. It is sent as spans are.

    `tool=None` says that the operator did nothing. Without `arguments`, only the tool is compared.
    Saying the same again changes nothing, so an action that was taken twice needs `times=2`.
    A higher `correction` replaces all that was said of the case under lower ones.
    """
    _send(agent, case, tool, arguments, times, correction)


@guarded
def _send(
    agent: str, case: object, tool: str | None, arguments: object, times: int, correction: int
) -> None:
    names = {attributes.AGENT_NAME: agent, attributes.CASE: case, attributes.TOOL_NAME: tool or ""}
    values: dict[str, str | int] = {TIMES: int(times), CORRECTION: int(correction)}
    values.update({key: _name(value) for key, value in names.items() if value is not None})
    if arguments is not None and settings.capture_content:
        values[attributes.TOOL_ARGUMENTS] = Snapshot().text(arguments)
    # A sampler that dropped some of a case's actions would make the rest look like all of them.
    tracer = copy.copy(settings.tracer)
    if isinstance(tracer, Tracer):
        tracer.sampler = ALWAYS_ON
    tracer.start_span(DECISION_SPAN, Context(), attributes=values).end()


def _name(value: object) -> str:
    return Snapshot(MAX_NAME).text(str(value.value if isinstance(value, Enum) else value))
