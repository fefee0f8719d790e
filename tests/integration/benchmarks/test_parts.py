"""The parts of `python -m benchmarks` that need no peer or service, on a tiny input, untimed."""

import dataclasses
import math

import pytest

from benchmarks import ingest, latency, removal, scaling, shadows, soak
from benchmarks.figures import Figure
from benchmarks.traffic import Traffic
from shadowloop.server.ingest.importer import import_files
from shadowloop.server.ingest.otlp import read_protobuf
from tests.support.chats import transcript

TRANSCRIPTS = [transcript(("get", {"n": n}), case=n, model="gpt-4o") for n in range(3)]


def measured(figures):
    values = {figure.label.strip(): figure.judged for figure in figures}
    assert all(map(math.isfinite, values.values()))
    return values


@pytest.mark.parametrize(
    ("figure", "row"),
    [
        (Figure("rate", 3000, against=100, at_least=20), "rate 3,000 100 30 >= 20 met"),
        (Figure("rate", 1900, against=100, at_least=20), "rate 1,900 100 19 >= 20 MISSED"),
        (Figure("s", 2.001, at_most=2), "s 2 <= 2 MISSED"),
        (Figure("s", 0, at_most=2), "s 0 <= 2 met"),
        (Figure("MB", 1.2345), "MB 1.23"),
    ],
)
def test_a_row_judges_the_ratio_where_there_is_one(figure, row):
    assert " ".join(str(figure).split()) == row


def test_each_lap_is_new_conversations_that_say_new_things(workspace):
    for body in Traffic(TRANSCRIPTS).bodies(laps=2):
        workspace.commit(read_protobuf(body).facts())

    distinct = "count(DISTINCT trace_id), count(DISTINCT conversation_id), count(DISTINCT case_id)"
    assert workspace.rows(f"SELECT {distinct}, sum(steps) FROM runs") == [(6, 6, 6, 12)]
    assert workspace.value("SELECT count(DISTINCT result) FROM tool_calls") == 2


def test_ingest_counts_what_it_sent(monkeypatch):
    monkeypatch.setattr(ingest, "LAPS", 2)
    # A run, and for each of its two steps the step and its model call, and one tool call.
    assert measured(ingest.measure(TRANSCRIPTS))["spans sent"] == 2 * 3 * 6


def test_latency_follows_each_probe(monkeypatch):
    monkeypatch.setattr(latency, "PROBES", 2)
    monkeypatch.setattr(latency, "LEAD_IN_S", 0)
    figures = measured(latency.under_load(Traffic(TRANSCRIPTS), spans_a_second=20))
    assert figures["to a query's answer, median s"] > figures["to the SDK's export, median s"] > 0


def test_the_soak_finds_the_servers_memory():
    figures = measured(soak.under_load(Traffic(TRANSCRIPTS), "support", 20, minutes=0.001))
    assert figures["peak, MB"] > 50


def test_removal_erases_one_run_and_expires_the_rest():
    figures = measured(removal.measure(TRANSCRIPTS))
    assert [figures[f"{operation}, runs"] for operation in ("rebuild", "erase", "expire")] == [
        12,
        1,
        11,
    ]


def test_shadows_never_pass_their_limit(monkeypatch):
    monkeypatch.setattr(shadows, "MODEL_S", 0.05)
    monkeypatch.setattr(shadows, "ROUNDS", 2)
    monkeypatch.setattr(shadows, "LIMITS", {"step": [2]})
    figures = measured(shadows.measure(TRANSCRIPTS))
    assert 0 < figures["serve, step mode, 2 at once, calls/s"] <= 1


@pytest.mark.parametrize("dimension", scaling.DIMENSIONS, ids=lambda scenario: scenario.name)
def test_each_dimension_of_scaling_makes_input_that_can_be_read(workspace, dimension):
    for number, content in enumerate(dimension.files(2, TRANSCRIPTS)):
        (file := workspace.folder / f"{number}.jsonl").write_bytes(content)
        import_files(workspace.store, [file])
    assert workspace.value("SELECT min(steps) FROM runs WHERE complete") == 2


def test_scaling_times_each_stage():
    stages = ("commits", "assembly", "assembly in passes", "report", "step mode")
    dimension = dataclasses.replace(scaling.DIMENSIONS[-1], stages=stages)
    costs = scaling.costs(dimension, 2, TRANSCRIPTS)
    assert [stage for stage, cost in costs.items() if cost.cpu_s > 0] == list(stages)
