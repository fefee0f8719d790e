"""Keep the SDK's spans from the collector, and read them through a scratch store's views."""

import json
from os import PathLike
from pathlib import Path
from types import SimpleNamespace
from typing import Self

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from shadowloop.records.errors import InputError
from shadowloop.sdk.settings import settings
from shadowloop.server.analytics.user_sql import select
from shadowloop.server.config.file import load_config
from shadowloop.server.config.root import Config
from shadowloop.server.ingest.otlp import read_protobuf
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.storage.fact_writer import FactWriter
from shadowloop.server.storage.store import Store

Row = SimpleNamespace


class Recording:
    """Records the agents that run inside its `with` block, and reads them through the views.

    Each row has its view's columns as attributes. Give `tracer_provider` to other instrumentation
    whose spans are to be recorded too.
    """

    def __init__(self, folder: str | PathLike[str]) -> None:
        self._exporter = InMemorySpanExporter()
        self.tracer_provider = TracerProvider(sampler=ALWAYS_ON, shutdown_on_exit=False)
        self.tracer_provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self._tracer = self.tracer_provider.get_tracer("shadowloop")
        self._store = Store.create(Path(folder) / "store")
        self._warehouse = Warehouse(self._store, load_config(None))
        self._stored_spans = 0
        self._is_entered = False

    def __enter__(self) -> Self:
        self._saved_settings = settings.tracer, settings.capture_content
        settings.tracer, settings.capture_content = self._tracer, True
        self._is_entered = True
        return self

    def __exit__(self, *_: object) -> None:
        settings.tracer, settings.capture_content = self._saved_settings
        self._is_entered = False

    def use_config(self, path: str | PathLike[str]) -> None:
        """Apply this file instead of `shadowloop.toml`, to the runs so far as well."""
        self._warehouse = Warehouse(self._store, load_config(Path(path)))

    @property
    def config(self) -> Config:
        return self._warehouse.config

    @property
    def runs(self) -> list[Row]:
        """The rows of the view `runs` so far, in order."""
        return self.sql("FROM runs ORDER BY started_at, run_id")

    @property
    def run(self) -> Row:
        """The test's only run. Raises `AssertionError` if there is not exactly one."""
        runs = self.runs
        if len(runs) != 1:
            raise AssertionError(f"expected one run, but {len(runs)} were recorded")
        return runs[0]

    @property
    def steps(self) -> list[Row]:
        """The rows of the view `steps` so far, in order."""
        return self._by_run("steps", "selected.step")

    @property
    def tool_calls(self) -> list[Row]:
        """The tool calls in order, with `arguments` parsed where it is valid JSON."""
        calls = self._by_run("tool_calls", "selected.position")
        for call in calls:
            call.arguments = _parsed(call.arguments)
        return calls

    @property
    def findings(self) -> list[Row]:
        """The rows of the view `findings` so far, in order."""
        return self._by_run("findings", "selected.step NULLS FIRST, selected.rule")

    def sql(self, query: str) -> list[Row]:
        """Return the rows of one SELECT on the views, which hold every span that has ended."""
        self._store_new_spans()
        return [Row(**row) for row in select(self._warehouse, query).to_pylist()]

    def _by_run(self, view: str, order: str) -> list[Row]:
        return self.sql(
            f"SELECT selected.* FROM {view} AS selected JOIN runs USING (run_id) "
            f"ORDER BY runs.started_at, run_id, {order}"
        )

    def _store_new_spans(self) -> None:
        # Otherwise a test that expects no findings would pass on an empty recording.
        if self._is_entered and settings.tracer is not self._tracer:
            raise InputError(
                "sl.configure() was called during the recording and took its spans away. Call it "
                "earlier: on import, or in a fixture that is set up before sl_recording."
            )
        new_spans = self._exporter.get_finished_spans()[self._stored_spans :]
        if new_spans:
            with FactWriter(self._store) as writer:
                writer.commit(read_protobuf(encode_spans(new_spans).SerializeToString()).facts())
            self._stored_spans += len(new_spans)


def _parsed(arguments: str | None) -> object:
    try:
        return None if arguments is None else json.loads(arguments)
    except ValueError:
        return arguments
