"""What the export queue asks of a transport: one attempt to send one batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

IS_SERVE_UP = (
    "check that `shadowloop serve` is running where the spans go: http://localhost:4318, unless "
    "sl.configure or OTEL_EXPORTER_OTLP_ENDPOINT names another place"
)


@dataclass(frozen=True)
class Delivery:
    """The result of one attempt. Spans that are neither delivered nor to be retried are dropped."""

    delivered: int = 0
    """How many spans were acknowledged."""

    retry: Sequence[ReadableSpan] = ()
    """The spans that a later attempt may deliver."""

    retry_after_s: float = 0.0
    """How long the server asked us to stay away."""


class Transport(Protocol):
    """Sends spans to one place. Waiting and trying again are left to the queue."""

    def send(self, spans: Sequence[ReadableSpan]) -> Delivery:
        """Make one attempt, which ends within a timeout."""

    def close(self) -> None:
        """Release the connections, without blocking."""


class ExporterTransport:
    """Sends through an OpenTelemetry exporter that the application owns."""

    def __init__(self, exporter: SpanExporter) -> None:
        self._exporter = exporter

    def send(self, spans: Sequence[ReadableSpan]) -> Delivery:
        # An exporter does not say whether a failure is final, so the spans are kept.
        succeeded = self._exporter.export(spans) is SpanExportResult.SUCCESS
        return Delivery(len(spans)) if succeeded else Delivery(retry=spans)

    def close(self) -> None:
        pass
