"""What a run, a model call and a tool call share: a span that ends once, however the call does."""

import inspect
from collections.abc import Mapping
from typing import Any

from opentelemetry import context as otel
from opentelemetry import trace

from shadowloop.records import attributes
from shadowloop.records.runs import Status
from shadowloop.sdk.breaker import BreakerTripped
from shadowloop.sdk.errors import guarded
from shadowloop.sdk.export.redaction import masked_attributes
from shadowloop.sdk.settings import settings
from shadowloop.sdk.tracing.context import SpanScope, spare_context
from shadowloop.sdk.tracing.snapshots import Snapshot

# What LangGraph and Pydantic AI raise to wait for a person. By name, so that neither is imported.
_PAUSES = frozenset({"GraphBubbleUp", "GraphInterrupt", "ApprovalRequired", "CallDeferred"})


class Paused(Exception):
    """Ends an activity as paused, for a framework that waits for a person without raising."""


class BaseSpan:
    """A call of the user's code, from its start until its result or its stream is finished."""

    def __init__(self, span: trace.Span | None, scope: object) -> None:
        """Without a `span`, nothing is recorded, and the caller's span stays the current one."""
        self.span = span or trace.INVALID_SPAN
        context = trace.set_span_in_context(span) if span else otel.get_current()
        self.position = SpanScope(scope, context)
        self.ended = False

    @property
    def records_content(self) -> bool:
        return settings.capture_content and self.span.is_recording()

    @property
    def trip(self) -> BreakerTripped | None:
        """The trip that takes the place of this call's own result."""
        return None

    def answer(self, trip: BreakerTripped) -> Any:
        raise trip.again()

    async def answer_async(self, trip: BreakerTripped) -> Any:
        answer = self.answer(trip)
        return await answer if inspect.isawaitable(answer) else answer

    def overrides(self, error: BaseException) -> bool:
        """Whether the trip also takes the place of this exception."""
        return False

    def is_stream(self, result: object) -> bool:
        """Whether the call goes on until `result` has been read."""
        return inspect.isgenerator(result) or inspect.isasyncgen(result)

    def describe(self, described: Mapping[str, Any]) -> None:
        """Set attributes that may hold content."""
        # Masking waits for our export thread, unless another processor would see the span.
        early = settings.has_other_processor
        self.span.set_attributes(
            masked_attributes(described, settings.masker) if early else described
        )

    def returned(self, result: object) -> None:
        """Note what the function gave, before it is awaited or read. It must not raise."""

    def add_item(self, item: object) -> None:
        """Note one item of the stream. It must not raise."""

    def record(self, result: object, status: Status) -> None:
        """Put what came of the call on the span."""

    @guarded
    def end(self, result: object = None, error: BaseException | None = None) -> None:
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
        """End as cancelled, unless it has ended: nobody will read the rest of its result."""
        if not self.ended:
            spare_context()  # a span processor may set context variables
            self.end(error=GeneratorExit())

    def status_after(self, error: BaseException | None) -> Status:
        if error is None:
            return "ok"
        if not isinstance(error, Exception):
            return "cancelled"
        paused = any(kind.__name__ in _PAUSES for kind in type(error).__mro__)
        return "paused" if paused or isinstance(error, Paused) else "error"

    def _record_status(self, status: Status, error: BaseException | None) -> None:
        self.span.set_attribute(attributes.STATUS, status)
        if error is not None and status in ("error", "tripped"):
            name = type(error).__name__
            self.span.set_attribute(attributes.ERROR_TYPE, name)
            described = _describe(error) if self.records_content else None
            self.span.set_status(trace.StatusCode.ERROR, described or name)


@guarded
def _describe(error: BaseException) -> str:
    return settings.masker.text(Snapshot(10_000).text(f"{type(error).__name__}: {error}"))
