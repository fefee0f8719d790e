"""The real SDK, exporting to memory, with its spans readable as they are or through the views."""

from unittest import mock

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import shadowloop as sl
from shadowloop.sdk import configure
from shadowloop.sdk.export import queue
from shadowloop.server.inference.traffic import read_traffic
from shadowloop.server.ingest.otlp import read_protobuf


def stop_exporting():
    """Give up on what is queued, so that it reaches no later test's server on the same port."""
    worker = configure._processor.queue and configure._processor.queue._worker
    with mock.patch.object(queue, "RETIRED_RETRY_S", 0):
        sl.configure(
            tracer_provider=TracerProvider(shutdown_on_exit=False), exporter=InMemorySpanExporter()
        )
    if worker:
        worker.join(1)  # its last attempt would log a warning in the next test


class Recording:
    def __init__(self, workspace):
        self.workspace = workspace
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.exporter = InMemorySpanExporter()
        self.expected_errors = 0
        self._stored = 0

    def __enter__(self):
        self.configure()
        self._errors = sl.stats().errors
        return self

    def __exit__(self, *_):
        # The SDK hides its own errors from the agent, but not from these tests.
        assert sl.stats().errors - self._errors == self.expected_errors

    def configure(self, **options):
        sl.configure(tracer_provider=self.provider, exporter=self.exporter, **options)

    def spans(self, prefix=""):
        assert sl.flush()
        return [span for span in self.exporter.get_finished_spans() if span.name.startswith(prefix)]

    def store(self):
        new = self.spans()[self._stored :]
        self._stored += len(new)
        batch = read_protobuf(encode_spans(new).SerializeToString())
        assert not batch.rejected
        self.workspace.commit(batch.facts())
        return self.workspace

    def rows(self, query):
        return self.store().rows(query)


def read_only_hints(recording):
    """Return what `init` learns from MCP annotations about each tool of the one agent."""
    [(agent,)] = recording.rows("SELECT DISTINCT agent FROM runs")
    tools = read_traffic(recording.workspace.warehouse, agent).tools
    return {name: tool.read_only_hints for name, tool in tools.items() if tool.read_only_hints}
