"""`configure`, `flush` and `stats`: where the spans go, and whether they got there."""

import atexit
import contextlib
import functools
import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from opentelemetry import trace
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SpanExporter

from shadowloop.records.errors import InputError
from shadowloop.records.prices import Price
from shadowloop.records.privacy import Privacy
from shadowloop.records.settings import read_switch
from shadowloop.rules.masking.masker import Masker
from shadowloop.sdk.errors import caught, never_raises, warn_once
from shadowloop.sdk.export.backlog import IS_SERVE_UP, ExporterTransport, QueueLimits, Transport
from shadowloop.sdk.export.exits import SignalDelay, before_abrupt_exit
from shadowloop.sdk.export.queue import ExportQueue
from shadowloop.sdk.export.redaction import captures_content, masked_spans, without_content
from shadowloop.sdk.settings import settings

EXIT_WAIT_S = 3.0

_MakeTransport = Callable[[], Transport]


@dataclass(frozen=True)
class Stats:
    """Counts of spans since `configure` or a fork, and of errors that the SDK kept to itself."""

    delivered: int
    dropped: int
    queued: int
    errors: int


class _Processor(SpanProcessor):
    """Puts ended spans in the export queue.

    It is added to a provider once. Configuring again, or forking, swaps the queue behind it.
    """

    def __init__(self) -> None:
        self.queue: ExportQueue | None = None
        self.providers: weakref.WeakSet[TracerProvider] = weakref.WeakSet()
        self.signals = SignalDelay(self._holds_finished_run, self._deliver_before_exit)
        self._retired: list[ExportQueue] = []

    @never_raises
    def on_end(self, span: ReadableSpan) -> None:
        queue = self.queue
        if queue is None or not (span.context and span.context.trace_flags.sampled):
            return
        parent = span.parent
        ends_run = parent is None or parent.is_remote or span.name.startswith("invoke_agent")
        queue.put(span, ends_run=ends_run)
        if ends_run:
            self.signals.update()
        self.signals.wait_if_dying()

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return self.queue is None or self.queue.drain(timeout_millis / 1000)

    def shutdown(self) -> None:
        """Deliver what is left. Of the exit hooks, only the first waits for a dead collector."""
        if not self._deliver_before_exit():
            self.replace_queue(None)
            self._retired = []
        self.signals.update()
        self.signals.finish()

    def replace_queue(self, queue: ExportQueue | None) -> None:
        old, self.queue = self.queue, queue
        if old is not None:
            old.retire()
            self._retired = [retired for retired in (*self._retired, old) if retired.backlog.queued]

    def after_fork(self) -> None:
        self.queue = self.queue and self.queue.fresh()
        self._retired = []

    def _queues(self) -> list[ExportQueue]:
        return [queue for queue in (self.queue, *self._retired) if queue is not None]

    def _holds_finished_run(self) -> bool:
        return any(queue.backlog.queued_runs for queue in self._queues())

    def _deliver_before_exit(self) -> bool:
        """Wait a short while for the spans that have ended. Return False if time ran out."""
        deadline_s = time.monotonic() + EXIT_WAIT_S
        for queue in self._queues():
            queue.drain(max(deadline_s - time.monotonic(), 0))
        left = sum(queue.backlog.queued for queue in self._queues())
        if left and time.monotonic() >= deadline_s:
            warn_once("shadowloop could not deliver %d spans before exit: %s", left, IS_SERVE_UP)
            return False
        return True


_processor = _Processor()


def configure(
    *,
    endpoint: str | None = None,
    headers: Mapping[str, str] | None = None,
    kafka: str | Sequence[str] | bool | None = None,
    service_name: str | None = None,
    capture_content: bool | None = None,
    privacy: Privacy | None = None,
    prices: Mapping[str, Price] | None = None,
    tracer_provider: TracerProvider | None = None,
    exporter: SpanExporter | None = None,
) -> None:
    """Start exporting spans. The standard `OTEL_*` variables apply unless an argument is given.

    This joins the application's TracerProvider, so call it after that is set. If there is none, it
    installs one. A wrong destination is logged, and nothing is then exported.

    Args:
        endpoint: The collector's address, such as `http://localhost:4318`.
        headers: Sent with every request, as in `{"Authorization": "Bearer TOKEN"}`. They replace
            `OTEL_EXPORTER_OTLP_HEADERS`, which goes only to the endpoint that it was given for.
        kafka: Brokers to send to instead, as `"host:9092"`. The other settings come from the
            `SHADOWLOOP_KAFKA_*` variables. `True` takes the brokers from there too, as
            `SHADOWLOOP_EXPORT=kafka` does if no destination is given here.
        service_name: The name of the service, if this call installs the TracerProvider.
        capture_content: Whether prompts, replies, arguments and results are recorded. By default
            they are, unless `OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT` says otherwise.
        privacy: What is masked before export. The default is secrets and card numbers.
        prices: Prices by model name or glob, for the breakers' `max_cost_usd`.
        tracer_provider: The provider to join, in place of the global one.
        exporter: An OpenTelemetry exporter to use in place of the OTLP one.
    """
    settings.capture_content = captures_content(capture_content)
    settings.prices = dict(prices or {})
    settings.masker = _masker(privacy or Privacy())
    provider = tracer_provider or _global_provider(service_name)
    if provider not in _processor.providers:
        _processor.providers.add(provider)
        provider.add_span_processor(_processor)
    settings.provider = provider
    settings.tracer = provider.get_tracer("shadowloop")

    make_transport = _chosen_transport(endpoint, headers, kafka, exporter)
    queue = None
    if make_transport:
        redact = functools.partial(_redacted, settings.masker, settings.capture_content)
        queue = ExportQueue(make_transport, _queue_limits(), redact, _processor.signals.update)
        queue.prepare()
    _processor.replace_queue(queue)
    _hook_into_process()


def flush(timeout: float = 10.0) -> bool:
    """Wait at most `timeout` seconds for the spans that have ended, and return whether they
    arrived.

    The result is True if the collector acknowledged every span since the last flush. It is False if
    any was dropped or is still waiting, or if nothing is being exported.
    """
    return _processor.queue is not None and _processor.queue.flush(timeout)


def stats() -> Stats:
    """Return how many spans were `delivered`, `dropped` or are `queued`, and the SDK's `errors`."""
    queue = _processor.queue
    if queue is None:
        return Stats(0, 0, 0, caught.total())
    backlog = queue.backlog
    return Stats(backlog.delivered, backlog.dropped, backlog.queued, caught.total())


def _redacted(
    masker: Masker, capture_content: bool, spans: Sequence[ReadableSpan]
) -> Iterable[ReadableSpan]:
    return masked_spans(spans if capture_content else list(map(without_content, spans)), masker)


def _masker(privacy: Privacy) -> Masker:
    """Return the masker. A missing key must neither stop the agent nor let anything out."""
    key = os.environ.get(privacy.key_env, "").strip()
    if privacy.needs_key and not key:
        warn_once(
            "%s is not set, so shadowloop gives all values of a kind the same mask, and calls "
            "that hold them cannot be compared.",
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


@never_raises
def _chosen_transport(
    endpoint: str | None,
    headers: Mapping[str, str] | None,
    kafka: str | Sequence[str] | bool | None,
    exporter: SpanExporter | None,
) -> _MakeTransport | None:
    """Return what makes the transport, or None to export nothing.

    Wrong settings must not stop the agent from starting, nor send its spans elsewhere.
    """
    if isinstance(kafka, str) and (switch := read_switch(kafka)) is not None:
        kafka = switch
    try:
        disabled = _variable("OTEL_SDK_DISABLED")
        if disabled and read_switch(disabled) is not False:
            if disabled == "true":
                return None
            raise InputError(f'OTEL_SDK_DISABLED is "{disabled}"; set it to true or false')
        if exporter:
            return functools.partial(ExporterTransport, exporter)
        if endpoint is None and not kafka:
            named = _variable("OTEL_TRACES_EXPORTER")
            if named == "none" or read_switch(named) is False:
                return None
            if kafka is None:
                kafka = _is_kafka_chosen()
        return _kafka_transport(kafka) if kafka else _otlp_transport(endpoint, headers)
    except InputError as error:
        warn_once(f"shadowloop exports nothing: {error}.")
        return None


def _is_kafka_chosen() -> bool:
    """Return whether `SHADOWLOOP_EXPORT` asks for Kafka.

    The brokers' variable alone decides nothing, since an agent may share it with the collector.
    """
    choice = _variable("SHADOWLOOP_EXPORT")
    if choice not in ("", "otlp", "kafka"):
        raise InputError(f'SHADOWLOOP_EXPORT must be otlp or kafka (found "{choice}")')
    return choice == "kafka"


def _kafka_transport(brokers: str | Sequence[str] | Literal[True]) -> _MakeTransport:
    from shadowloop.records.kafka import KafkaSettings, variable

    with _needs_extra("kafka"):
        from shadowloop.sdk.export.kafka import KafkaTransport
        from shadowloop.sdk.export.kafka_clients import check_tls_files

    named = None if brokers is True else brokers if isinstance(brokers, str) else ",".join(brokers)
    chosen = KafkaSettings.from_environment(os.environ, named)
    if chosen is None:
        raise InputError(f"{variable('brokers')} is not set")
    check_tls_files(chosen)
    return functools.partial(KafkaTransport, chosen)


def _otlp_transport(endpoint: str | None, headers: Mapping[str, str] | None) -> _MakeTransport:
    # Imported here because they load protobuf and an HTTP client, which decorating does not need.
    from shadowloop.sdk.export.destination import find_destination
    from shadowloop.sdk.export.otlp import http_transport, otlp_variable

    destination = find_destination(
        endpoint, headers, os.environ, has_other_exporter=settings.has_other_processor
    )
    # With an endpoint given in code, the variable may be meant for another exporter.
    protocol = otlp_variable("PROTOCOL").lower()
    if endpoint is None and protocol not in ("", "http/protobuf", "grpc"):
        warn_once(
            'shadowloop cannot send "%s", and sends http/protobuf instead. '
            "Set OTEL_EXPORTER_OTLP_PROTOCOL to http/protobuf or grpc.",
            protocol,
        )
    if not destination.is_grpc:
        return functools.partial(http_transport, destination)
    with _needs_extra("grpc"):
        from shadowloop.sdk.export.otlp_grpc import grpc_transport, tls_credentials
    return functools.partial(grpc_transport, destination, tls_credentials(destination))


@contextlib.contextmanager
def _needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import into an `InputError` that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(f"{error.name} is missing; install shadowloop-sdk[{extra}]") from None


def _queue_limits() -> QueueLimits:
    def number(name: str, default: float) -> int:
        value = _variable(name)
        return max(int(value) if value.isdecimal() else int(default), 1)

    return QueueLimits(
        delay_s=number("OTEL_BSP_SCHEDULE_DELAY", QueueLimits.delay_s * 1000) / 1000,
        queue_spans=number("OTEL_BSP_MAX_QUEUE_SIZE", QueueLimits.queue_spans),
        batch_spans=number("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", QueueLimits.batch_spans),
    )


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


@functools.cache
def _hook_into_process() -> None:
    atexit.register(_processor.shutdown)
    before_abrupt_exit(_processor.shutdown)
    _processor.signals.install()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_processor.after_fork)
