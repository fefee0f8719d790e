"""`BaseSpan`, the base class of a run, a model call and a tool call in progress."""

import inspect
from collections.abc import Mapping
from typing import Any

from opentelemetry import context as otel
from opentelemetry import trace

from shadowloop.records import attributes
from shadowloop.records.runs import Status
from shadowloop.sdk.breaker import BreakerTripped
from shadowloop.sdk.errors import never_raises
from shadowloop.sdk.export.redaction import masked_attributes
from shadowloop.sdk.settings import settings
from shadowloop.sdk.tracing.context import SpanScope, protect_context_from_gc
from shadowloop.sdk.tracing.snapshots import Snapshot

# LangGraph and Pydantic AI raise these to wait for a person. They are matched by name, so that
# neither framework has to be imported.
_PAUSE_EXCEPTIONS = frozenset(
    {"GraphBubbleUp", "GraphInterrupt", "ApprovalRequired", "CallDeferred"}
)


class Paused(Exception):
    """Ends an operation as paused, for a framework that waits for a person without raising."""


class BaseSpan:
    """An operation in progress: one call of the user's code, with the span that records it.

    It lasts until the call's result, or its stream, is finished, and it ends exactly once. The
    user's code runs inside `with operation.active:`, which makes the span and the scope current.
    """

    def __init__(self, span: trace.Span | None, scope: object) -> None:
        """Begin an operation, whose code will run in `scope`.

        Without a `span`, nothing is recorded, and the caller's span stays the current one.
        """
        self.span = span or trace.INVALID_SPAN
        context = trace.set_span_in_context(span) if span else otel.get_current()
        self.active = SpanScope(scope, context)
        self.ended = False

    @property
    def records_content(self) -> bool:
        return settings.capture_content and self.span.is_recording()

    @property
    def trip(self) -> BreakerTripped | None:
        """The breaker's trip that replaces this call's own result, if there is one."""
        return None

    def resolve_trip(self, trip: BreakerTripped) -> Any:
        """Return what the caller gets after a trip, or raise the trip."""
        raise trip.copy()

    async def resolve_trip_async(self, trip: BreakerTripped) -> Any:
        answer = self.resolve_trip(trip)
        return await answer if inspect.isawaitable(answer) else answer

    def trip_replaces(self, error: BaseException) -> bool:
        """Return whether the trip also replaces this exception."""
        return False

    def is_stream(self, result: object) -> bool:
        """Return whether the operation goes on until `result` has been read."""
        return inspect.isgenerator(result) or inspect.isasyncgen(result)

    def set_content_attributes(self, values: Mapping[str, Any]) -> None:
        """Set span attributes that may hold user content, and so need masking."""
        # Masking waits for our export thread, unless another processor would see the span.
        mask_now = settings.has_other_processor
        self.span.set_attributes(masked_attributes(values, settings.masker) if mask_now else values)

    def on_return(self, result: object) -> None:
        """Observe what the function returned, before it is awaited or read. It must not raise."""

    def add_item(self, item: object) -> None:
        """Observe one item of the stream. It must not raise."""

    def record(self, result: object, status: Status) -> None:
        """Write the call's outcome to the span, just before that ends."""

    @never_raises
    def end(self, result: object = None, error: BaseException | None = None) -> None:
        """End the operation with a result or an error. Later calls do nothing."""
        if self.ended:
            return
        self.ended = True
        try:
            status = self.status_after(error)
            if status != "ok":
                self._record_status(status, (self.trip or error) if status == "tripped" else error)
            self.record(result, status)
        finally:
            self.span.end()

    def abandon(self) -> None:
        """End the operation as cancelled, because nobody will read the rest of its result."""
        if not self.ended:
            protect_context_from_gc()  # A span processor may set context variables.
            self.end(error=GeneratorExit())

    def status_after(self, error: BaseException | None) -> Status:
        """Return the status of a call that raised `error`, or that returned if it is None."""
        if error is None:
            return "ok"
        if not isinstance(error, Exception):
            return "cancelled"
        paused = any(kind.__name__ in _PAUSE_EXCEPTIONS for kind in type(error).__mro__)
        return "paused" if paused or isinstance(error, Paused) else "error"

    def _record_status(self, status: Status, error: BaseException | None) -> None:
        self.span.set_attribute(attributes.STATUS, status)
        if error is not None and status in ("error", "tripped"):
            name = type(error).__name__
            self.span.set_attribute(attributes.ERROR_TYPE, name)
            message = _error_text(error) if self.records_content else None
            self.span.set_status(trace.StatusCode.ERROR, message or name)


@never_raises
def _error_text(error: BaseException) -> str:
    return settings.masker.text(Snapshot(10_000).text(f"{type(error).__name__}: {error}"))
