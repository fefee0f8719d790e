"""`configure`, `flush` and `stats`: where the spans go, and whether they got there."""

import atexit
import functools
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from opentelemetry import trace
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SpanExporter

from shadowloop.records.errors import InputError
from shadowloop.records.prices import Price
from shadowloop.records.privacy import Privacy
from shadowloop.rules.masking import Masker
from shadowloop.sdk.boundary import caught, guarded, warn_once
from shadowloop.sdk.exits import before_abrupt_exit, is_pool_worker
from shadowloop.sdk.export import IS_SERVE_UP, Exporter, ExportQueue, QueueLimits
from shadowloop.sdk.settings import settings

EXIT_WAIT_S = 3.0


@dataclass(frozen=True)
class Stats:
    """Counts of spans since `configure` or a fork, and of errors that the SDK kept to itself."""

    delivered: int
    dropped: int
    queued: int
    errors: int


class _Processor(SpanProcessor):
    """Added to a provider once. Configuring again, or forking, swaps the queue behind it."""

    def __init__(self) -> None:
        self.queue: ExportQueue | None = None
        self.providers: weakref.WeakSet[TracerProvider] = weakref.WeakSet()

    @guarded
    def on_end(self, span: ReadableSpan) -> None:
        queue = self.queue
        if queue is None or not (span.context and span.context.trace_flags.sampled):
            return
        queue.put(span)
        if span.name.startswith("invoke_agent") and is_pool_worker():
            queue.drain_if_healthy(EXIT_WAIT_S)

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return self.queue is None or self.queue.drain(timeout_millis / 1000)

    def shutdown(self) -> None:
        """Several hooks call this at exit, and a collector that is down must be waited for once."""
        queue = self.queue
        if queue is not None:
            queue.drain(EXIT_WAIT_S)
            if queue.queued:
                self.queue = None
                warn_once(
                    "shadowloop could not deliver %d spans before exit: %s",
                    queue.queued,
                    IS_SERVE_UP,
                )

    def after_fork(self) -> None:
        self.queue = self.queue and self.queue.fresh()


_processor = _Processor()


def configure(
    *,
    endpoint: str | None = None,
    kafka: str | Sequence[str] | bool | None = None,
    service_name: str | None = None,
    capture_content: bool | None = None,
    privacy: Privacy | None = None,
    prices: Mapping[str, Price] | None = None,
    tracer_provider: TracerProvider | None = None,
    exporter: SpanExporter | None = None,
) -> None:
    """Send spans over OTLP/HTTP, by the standard `OTEL_*` variables unless told otherwise here.

    This joins the application's TracerProvider, so call it after that is set. With none, it
    installs one, named `service_name`. `endpoint` is the collector's address, such as
    `http://localhost:4318`; `exporter` takes the place of the OTLP exporter. `privacy` says
    what is masked before export: by default, secrets and card numbers. `prices`, by model name or
    glob, are for the breakers' `max_cost_usd`.

    `kafka` sends to these brokers instead, as `"host:9092"`, with the rest taken from the
    `SHADOWLOOP_KAFKA_*` variables. `True` takes the brokers from there too, as
    `SHADOWLOOP_EXPORT=kafka` does where no destination is given here.
    """
    settings.prices = dict(prices or {})
    settings.masker = _masker(privacy or Privacy())
    provider = tracer_provider or _global_provider(service_name)
    if provider not in _processor.providers:
        _processor.providers.add(provider)
        provider.add_span_processor(_processor)
    settings.provider = provider
    settings.tracer = provider.get_tracer("shadowloop")
    settings.capture_content = _wants_content() if capture_content is None else capture_content

    make_exporter = (lambda: exporter) if exporter else _chosen_exporter(endpoint, kafka)
    if _processor.queue is not None:
        _processor.queue.retire()
    _processor.queue = ExportQueue(make_exporter, _queue_limits()) if make_exporter else None
    if _processor.queue is not None:
        _processor.queue.prepare()
    _hook_into_process()


def flush(timeout: float = 10.0) -> bool:
    """Wait at most `timeout` seconds for the spans that have ended.

    True if the collector acknowledged every one since the last flush. False if any was dropped
    or is still waiting, or if nothing is being exported.
    """
    return _processor.queue is not None and _processor.queue.flush(timeout)


def stats() -> Stats:
    """How many spans were `delivered`, `dropped` or are `queued`, and the SDK's own `errors`."""
    queue = _processor.queue
    if queue is None:
        return Stats(0, 0, 0, caught.total())
    return Stats(queue.delivered, queue.dropped, queue.queued, caught.total())


def _masker(privacy: Privacy) -> Masker:
    """A missing key must not stop the agent from starting, nor let anything out."""
    key = os.environ.get(privacy.key_env, "").strip()
    if privacy.needs_key and not key:
        warn_once(
            "%s is not set, so shadowloop gives all values of a kind the same mask, and calls "
            "that differ only in them compare as equal.",
            privacy.key_env,
        )
    return Masker(privacy, key)


def _global_provider(service_name: str | None) -> TracerProvider:
    existing = trace.get_tracer_provider()
    if hasattr(existing, "add_span_processor"):
        return existing  # type: ignore[return-value]
    provider = TracerProvider(
        resource=Resource.create({SERVICE_NAME: service_name} if service_name else {})
    )
    if isinstance(existing, trace.ProxyTracerProvider):
        trace.set_tracer_provider(provider)
    return provider


def _chosen_exporter(
    endpoint: str | None, kafka: str | Sequence[str] | bool | None
) -> Callable[[], Exporter] | None:
    """The brokers' variable alone decides nothing: an agent may share it with the collector."""
    if kafka is None and endpoint is None and _variable("OTEL_TRACES_EXPORTER") != "none":
        choice = _variable("SHADOWLOOP_EXPORT")
        if choice not in ("", "otlp", "kafka"):
            warn_once('SHADOWLOOP_EXPORT must be otlp or kafka (found "%s"); using otlp.', choice)
        kafka = choice == "kafka"
    return _kafka_exporter(kafka) if kafka else _otlp_exporter(endpoint)


@guarded
def _kafka_exporter(brokers: str | Sequence[str] | Literal[True]) -> Callable[[], Exporter] | None:
    """Wrong settings must not stop the agent from starting, nor send its spans elsewhere."""
    from shadowloop.records.kafka_settings import KafkaSettings, variable
    from shadowloop.sdk.kafka.clients import check_tls_files
    from shadowloop.sdk.kafka.exporter import KafkaExporter

    named = None if brokers is True else brokers if isinstance(brokers, str) else ",".join(brokers)
    try:
        chosen = KafkaSettings.from_environment(os.environ, named)
        if chosen is None:
            raise InputError(f"{variable('brokers')} is not set")
        check_tls_files(chosen)
    except InputError as error:
        warn_once(f"shadowloop exports nothing: {error}.")
        return None
    return functools.partial(KafkaExporter, chosen)


def _otlp_exporter(endpoint: str | None) -> Callable[[], Exporter] | None:
    # Imported here because it loads protobuf and an HTTP client, which decorating does not need.
    from shadowloop.sdk.otlp.exporter import OtlpExporter

    if endpoint is not None:
        return functools.partial(OtlpExporter, endpoint)
    if _variable("OTEL_TRACES_EXPORTER") == "none":
        return None
    protocol = _variable("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or _variable(
        "OTEL_EXPORTER_OTLP_PROTOCOL"
    )
    if protocol == "grpc":
        warn_once("shadowloop sends OTLP over HTTP, not gRPC: give configure() an endpoint for it.")
    return functools.partial(OtlpExporter, None)


def _queue_limits() -> QueueLimits:
    def number(name: str, default: float) -> int:
        value = _variable(name)
        return max(int(value) if value.isdecimal() else int(default), 1)

    return QueueLimits(
        delay_s=number("OTEL_BSP_SCHEDULE_DELAY", QueueLimits.delay_s * 1000) / 1000,
        queue_spans=number("OTEL_BSP_MAX_QUEUE_SIZE", QueueLimits.queue_spans),
        batch_spans=number("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", QueueLimits.batch_spans),
    )


def _wants_content() -> bool:
    choice = _variable("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT")
    return choice not in ("false", "no_content")


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


@functools.cache
def _hook_into_process() -> None:
    atexit.register(_processor.shutdown)
    before_abrupt_exit(_processor.shutdown)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_processor.after_fork)
