import subprocess
import sys

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import TraceIdRatioBased

import shadowloop as sl
from shadowloop.server.app.serve import run_server

CALLS = "SELECT case_id, tool, arguments FROM runs LEFT JOIN tool_calls USING (run_id) WHERE source = 'human' ORDER BY ALL"


def test_a_decision_meets_the_run_of_its_case(recording):
    @sl.tool
    def refund(amount):
        return "ok"

    @sl.agent(name="support", version="v1")
    def handle():
        sl.annotate(case=17)
        refund(5)

    handle()
    recording.store()
    for _ in range(2):
        sl.decision(agent="support", case=17, tool="refund", arguments={"amount": 6})

    assert recording.rows("SELECT reference, candidate, kind FROM comparisons") == [
        ("v1", "human", "arguments")
    ]
    sl.decision(agent="support", case=17, tool="close", times=2, correction=1)
    assert recording.rows(CALLS) == [("17", "close", None)] * 2


def test_without_content_only_the_tool_is_sent(recording):
    recording.configure(capture_content=False)

    sl.decision(agent="support", case="a", tool="refund", arguments={"amount": 6})

    assert recording.rows(CALLS) == [("a", "refund", None)]


def test_a_sampler_drops_runs_and_no_decisions(recording):
    exporter = InMemorySpanExporter()
    provider = TracerProvider(TraceIdRatioBased(0), shutdown_on_exit=False)
    sl.configure(exporter=exporter, tracer_provider=provider)

    sl.decision(agent="support", case="a", tool="refund")
    sl.agent(lambda: None, name="support")()

    assert sl.flush()
    assert [span.name for span in exporter.get_finished_spans()] == ["shadowloop.decision"]


def test_a_value_that_cannot_be_read_does_not_reach_the_application(recording):
    class Unprintable:
        def __str__(self):
            raise RuntimeError

    recording.expected_errors = 1
    sl.decision(agent="support", case=Unprintable(), tool="refund")

    assert recording.spans() == []


def test_an_application_sends_decisions_with_nothing_heavy_loaded(workspace):
    script = """
import sys, shadowloop as sl
sl.configure(endpoint=sys.argv[1])
sl.decision(agent="support", case="a", tool=None)
sl.decision(agent="support", case="b", tool="refund", arguments="for Ann")
sl.flush()
assert not {"duckdb", "pandas", "pyarrow"} & set(sys.modules)
"""
    with run_server(workspace.warehouse, 0) as url:
        subprocess.run([sys.executable, "-c", script, url], check=True, timeout=60)

    assert workspace.rows(CALLS) == [("a", None, None)]
    [refused] = [note for note in workspace.report()["notes"] if "left out" in note]
    assert 'decision is not valid: "arguments"' in refused
    assert "Ann" not in refused
