"""`step`: a step's boundary, drawn by hand."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry import context as otel
from opentelemetry import trace

from shadowloop.sdk.boundary import guarded
from shadowloop.sdk.breaker import BreakerTripped
from shadowloop.sdk.decorators import warn_outside_run
from shadowloop.sdk.position import Scope, current_scope, open_scope, spare_context
from shadowloop.sdk.run import OpenRun, OpenStep


@contextmanager
def step() -> Iterator[None]:
    """Make one step of all the model and tool calls inside the `with` block."""
    outer = open_scope()
    if outer is None:
        warn_outside_run("step")
        yield
        return
    opened = _open(outer.run)
    if opened is None:
        outer.run.refuse_if_tripped()
        yield
        return

    # No tokens here: the block may span a `yield`, and end in another task than it began in.
    inner, outer_context = Scope(outer.run, opened), otel.get_current()
    current_scope.set(inner)
    otel.attach(trace.set_span_in_context(opened.span))
    try:
        yield
    except GeneratorExit:
        spare_context()
        raise
    finally:
        if current_scope.get() is inner:
            current_scope.set(outer)
            otel.attach(outer_context)
        _close(outer.run, opened)


@guarded
def _open(run: OpenRun) -> OpenStep | None:
    try:
        return run.open_step(by_hand=True)
    except BreakerTripped:
        return None


@guarded
def _close(run: OpenRun, opened: OpenStep) -> None:
    if run.step is opened:
        run.step = None
    opened.last_active_ns = time.time_ns()
    opened.close()
