"""A store and its configuration, driven from inside the test's process."""

import json

from shadowloop.server.analytics.user_sql import select
from shadowloop.server.config.file import load_config
from shadowloop.server.ingest.importer import import_files
from shadowloop.server.ingest.otlp_json import read_json
from shadowloop.server.pipeline.assembler import locate_traces
from shadowloop.server.pipeline.tables import SCHEMAS
from shadowloop.server.pipeline.traces import load_traces
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.report.query import build_report
from shadowloop.server.storage.fact_writer import FactWriter
from shadowloop.server.storage.segments import Segments
from shadowloop.server.storage.store import Store
from tests.support import otlp

# For a test in which only the candidate is to be asked.
NO_DEFAULTS = '[agents."*"]\ncontrol = false\njudge = false\n'


def without_defaults(settings):
    """Return a configuration that has its own `[agents."*"]`, with no default control or judge."""
    return settings.replace('[agents."*"]\n', NO_DEFAULTS)


def unchecked(warehouse):
    """Return the tables as they stand, for a test of what is stored before anyone catches up."""
    return Segments(warehouse.store.backend, warehouse.key, SCHEMAS)


class Workspace:
    def __init__(self, folder):
        self.folder = folder
        self.store = Store.create(folder / "store")
        self.config_file = folder / "settings.toml"
        self.configure("")

    def configure(self, toml):
        self.config_file.write_text(toml)
        self.warehouse = Warehouse(self.store, load_config(self.config_file))

    @property
    def facts(self):
        return self.store.root / "facts"

    @property
    def tables(self):
        return self.store.root / self.warehouse.segments.folder

    @property
    def options(self):
        return ["--store", self.store.root, "--config", self.config_file]

    def commit(self, facts):
        with FactWriter(self.store) as writer:
            writer.commit(facts)

    def add_spans(self, *spans, service="shop"):
        batch = read_json(otlp.request(*spans, service=service))
        assert not batch.rejected
        self.commit(batch.facts())

    def write(self, *transcripts, name="runs.jsonl"):
        path = self.folder / name
        path.write_text("".join(json.dumps(transcript) + "\n" for transcript in transcripts))
        return path

    def add_transcripts(self, *transcripts):
        return import_files(self.store, [self.write(*transcripts)], config=self.warehouse.config)[0]

    def dicts(self, query):
        return select(self.warehouse, query).to_pylist()

    def rows(self, query):
        return [tuple(row.values()) for row in self.dicts(query)]

    def value(self, query):
        [(value,)] = self.rows(query)
        return value

    def outcomes(self):
        """Every stored outcome, also those that a later one replaced."""
        trace_ids = [trace_id for (trace_id,) in self.rows("SELECT DISTINCT trace_id FROM runs")]
        traces = {}
        load_traces(self.warehouse, locate_traces(self.warehouse, trace_ids), traces)
        return [outcome for trace in traces.values() for outcome in trace.outcomes]

    def report(self, **filters):
        return build_report(self.warehouse, **filters).nested()
