"""Spans to the bytes of an OTLP request.

OpenTelemetry's encoder builds each message from finished smaller ones, which copies a prompt a
dozen times. So ordinary spans are written in place here, and only the others are left to it.
"""

from collections.abc import Sequence
from typing import Any

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import SpanFlags
from opentelemetry.sdk.trace import ReadableSpan

from shadowloop.sdk.export.redaction import plain_attributes

_HAS_LOCAL_PARENT = SpanFlags.SPAN_FLAGS_CONTEXT_HAS_IS_REMOTE_MASK
_FIELDS = {str: "string_value", bool: "bool_value", int: "int_value", float: "double_value"}


def encode(spans: Sequence[ReadableSpan]) -> bytes:
    request = ExportTraceServiceRequest()
    by_source: dict[tuple[int, object], Any] = {}
    unusual = []
    for span in spans:
        source = id(span.resource), span.instrumentation_scope
        written = by_source.get(source)
        if written is None:  # the first of its source brings the resource and the scope
            request.MergeFrom(encode_spans([span]))
            by_source[source] = request.resource_spans[-1].scope_spans[0].spans
        elif not _write(span, written):
            unusual.append(span)
    request.MergeFrom(encode_spans(unusual))
    return request.SerializeToString()


def _write(span: ReadableSpan, written: Any) -> bool:
    context, parent = span.context, span.parent
    if span.events or span.links or context.trace_state or (parent and parent.is_remote):
        return False
    message = written.add(
        trace_id=context.trace_id.to_bytes(16),
        span_id=context.span_id.to_bytes(8),
        parent_span_id=parent.span_id.to_bytes(8) if parent else None,
        name=span.name,
        kind=span.kind.value + 1,  # OTLP's 0 is for an unspecified kind
        start_time_unix_nano=span.start_time,
        end_time_unix_nano=span.end_time,
        status={"code": span.status.status_code.value, "message": span.status.description},
        dropped_attributes_count=span.dropped_attributes,
        dropped_events_count=span.dropped_events,
        dropped_links_count=span.dropped_links,
        flags=_HAS_LOCAL_PARENT,
    )
    add = message.attributes.add
    try:
        for name, value in plain_attributes(span).items():
            holder = add(key=name).value
            if type(value) is tuple and value:
                for each in value:
                    setattr(holder.array_value.values.add(), _FIELDS[type(each)], each)
            else:
                setattr(holder, _FIELDS[type(value)], value)
    except (KeyError, ValueError):  # another type, a lone surrogate, or a number past 64 bits
        del written[-1]
        return False
    return True
