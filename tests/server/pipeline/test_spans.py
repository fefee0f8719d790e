import json
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shadowloop.records import attributes
from shadowloop.server.pipeline import assembler
from shadowloop.server.pipeline.assembler import Assembler
from shadowloop.server.storage.fact_reader import FactReader
from tests.support.examples import example_count
from tests.support.otlp import agent, asks, chat, span, text, tool
from tests.support.workspace import Workspace

QUESTION = [text("user", "refund A1")]
RUN = [
    span(1, 0, 0, 10, agent(conversation="c1")),
    span(2, 1, 1, 2, chat(QUESTION, asks("get_order", {"id": "A1"}), (100, 10))),
    span(3, 1, 2, 4, tool("get_order", {"id": "A1"}, "found", "call_1")),
    span(4, 1, 5, 6, chat(QUESTION, text("assistant", "done"), (150, 5))),
]


def test_steps_are_inferred_from_plain_genai_spans(workspace):
    workspace.add_spans(*RUN)

    assert workspace.rows(
        "SELECT agent, version, case_id, duration_s, complete, status, steps, tool_calls, input_tokens, output_tokens, peak_context_tokens FROM runs"
    ) == [("support", "v1", "c1", 10.0, True, "ok", 2, 1, 250, 15, 150)]
    assert workspace.value("SELECT cost_usd FROM runs") == pytest.approx(
        (250 * 2.5 + 15 * 10) / 1e6
    )
    assert workspace.rows(
        "SELECT step, turn, model, duration_s, context_tokens, tokens_estimated FROM steps ORDER BY 1"
    ) == [
        (1, 1, "gpt-4o", 3.0, 100, False),
        (2, 1, "gpt-4o", 1.0, 150, False),
    ]
    assert workspace.rows(
        "SELECT step, tool, arguments, result, failed, effect, duration_s FROM tool_calls"
    ) == [(1, "get_order", '{"id":"A1"}', "found", False, "write", 2.0)]


def test_a_batch_sent_twice_counts_once_and_the_first_copy_wins(workspace):
    workspace.add_spans(*RUN)
    workspace.add_spans(*RUN[:3], span(4, 1, 5, 6, chat(tokens=(999, 999))))

    assert workspace.rows("SELECT steps, tool_calls, input_tokens FROM runs") == [(2, 1, 250)]


def test_one_span_id_in_two_traces_is_two_spans(workspace):
    workspace.add_spans(*RUN, *(span | {"traceId": "cd" * 16} for span in RUN))

    assert workspace.rows("SELECT count(DISTINCT run_id), sum(steps) FROM runs") == [(2, 4)]


def test_a_run_whose_root_has_not_come_is_incomplete_until_it_does(workspace):
    workspace.add_spans(*reversed(RUN[1:]))
    assert workspace.rows("SELECT agent, complete, status, duration_s, steps FROM runs") == [
        ("shop", False, None, None, 2)
    ]

    workspace.add_spans(RUN[0])
    assert workspace.rows("SELECT agent, complete, steps FROM runs") == [("support", True, 2)]


def test_other_spans_make_no_runs_and_do_not_break_the_chain(workspace):
    workspace.add_spans(
        span(9, 0, 0, 9, name="POST /chat"),
        span(1, 9, 0, 9, agent()),
        span(2, 1, 1, 5, name="middleware"),
        span(3, 2, 1, 2, chat()),
        span(4, 3, 1, 2, name="POST /v1/chat/completions"),
        span(1, 0, 0, 1, name="GET /healthz", trace="cd" * 16),
    )

    assert workspace.rows("SELECT agent, steps FROM runs") == [("support", 1)]


def test_a_trace_with_no_agent_span_is_a_run_of_its_service(workspace):
    workspace.add_spans(
        span(1, 77, 0, 9, kind=2), span(2, 1, 1, 2, chat()), span(3, 1, 3, 4, chat())
    )

    assert workspace.rows("SELECT agent, version, complete, duration_s, steps FROM runs") == [
        ("shop", None, True, 9.0, 2)
    ]


def test_nested_records_of_one_call_are_one_step(workspace):
    workspace.add_spans(
        RUN[0], span(2, 1, 1, 2, chat(tokens=(30, 1))), span(3, 2, 1, 2, chat(tokens=(30, 1)))
    )

    assert workspace.rows("SELECT steps, input_tokens FROM runs") == [(1, 30)]


@pytest.mark.parametrize(
    ("reported", "cached", "context"), [(130_213, 128_955, 130_213), (5, 1_000, 1_005)]
)
def test_the_context_includes_cached_tokens_however_they_are_reported(
    workspace, reported, cached, context
):
    workspace.add_spans(
        span(1, 0, 0, 1, chat(tokens=(reported, 1)) | {attributes.CACHE_READ_TOKENS: cached})
    )

    assert workspace.value("SELECT context_tokens FROM steps") == context


def test_unknown_values_are_null_and_estimates_are_marked(workspace):
    workspace.add_spans(
        RUN[0], span(2, 1, 1, 2, chat([text("user", "x" * 400)])), span(3, 1, 3, 4, chat())
    )

    assert workspace.rows(
        "SELECT input_tokens, output_tokens, peak_context_tokens, cost_usd, success FROM runs"
    ) == [(None,) * 5]
    assert workspace.rows(
        "SELECT context_tokens, tokens_estimated, output_tokens FROM steps ORDER BY step"
    ) == [
        (104, True, None),
        (None, False, None),
    ]


def test_parents_that_form_a_cycle_do_not_hang_assembly(workspace):
    workspace.add_spans(
        span(1, 2, 0, 1), span(2, 1, 0, 1), span(3, 1, 0, 1, chat()), span(4, 4, 2, 3, tool("t"))
    )

    assert workspace.rows("SELECT complete, steps, tool_calls FROM runs") == [(False, 1, 1)]


def test_a_span_that_cannot_be_read_is_counted_and_stops_nothing(workspace):
    deep = '[{"role": "tool", "parts": [{"type": "tool_call_response", "response": %s}]}]' % (
        "[" * 1000 + "]" * 1000
    )
    garbled = asks("t", "[" * 900 + "]" * 900)
    workspace.add_spans(
        *RUN,
        span(5, 1, 7, 8, chat() | {attributes.INPUT_MESSAGES: deep}),
        span(6, 1, 8, 9, chat(QUESTION, garbled)),
    )

    unreadable = [
        note
        for note in workspace.report()["notes"]
        if "1 span left out: stored, but unreadable" in note
    ]
    assert (
        workspace.value("SELECT steps FROM runs") + len(unreadable) == 4
    )  # Python 3.12 and later read it
    assert (
        workspace.value("SELECT json_type(arguments) FROM tool_calls WHERE tool = 't'") == "VARCHAR"
    )


NAMES = [
    value for name, value in vars(attributes).items() if name.isupper() and isinstance(value, str)
]
KEYS = st.sampled_from(
    [
        "role",
        "parts",
        "type",
        "content",
        "name",
        "id",
        "arguments",
        "response",
        "polling",
        "max_repeats",
        "rule",
        "step",
    ]
)
SHAPES = st.recursive(
    st.booleans()
    | st.integers(-5, 2**62)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.sampled_from(["", "text", "tool_call", "user"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=example_count(25))
@given(
    st.lists(
        st.dictionaries(st.sampled_from(NAMES), SHAPES | SHAPES.map(json.dumps), max_size=8),
        min_size=4,
        max_size=4,
    )
)
def test_attributes_of_any_shape_are_read_without_error(junk):
    with tempfile.TemporaryDirectory() as folder:
        workspace = Workspace(Path(folder))
        kinds = [agent(), chat(QUESTION, asks("t", {})), tool("t", {}), chat(QUESTION)]
        workspace.add_spans(
            *(span(n + 1, min(n, 1), n, n + 1, kinds[n] | junk[n]) for n in range(4))
        )

        assert workspace.report()["notes"] == []


def turn(number, version, conversation, amount):
    """A run that refunds, in a trace of its own, with the history so far in its prompt."""
    trace = f"{number + 1:016x}{int(version[1:]):016x}"
    history = [text("user", f"message {earlier}") for earlier in range(number + 1)]
    start = number * 10 + int(version[1:]) * 100
    return [
        span(
            1,
            0,
            start,
            start + 5,
            agent("support", version, conversation)
            | {attributes.CASE: "case" if number == 1 else None},
            trace=trace,
        ),
        span(
            2,
            1,
            start + 1,
            start + 2,
            chat(history, asks("refund", {"amount": amount}), (100, 1)),
            trace=trace,
        ),
        span(
            3,
            1,
            start + 2,
            start + 3,
            tool("refund", {"amount": amount}, "ok", "call_1"),
            trace=trace,
        ),
    ]


TRAFFIC = [
    span
    for number in range(3)
    for span in turn(number, "v1", "a", 5) + turn(number, "v2", "b", 5 + number)
]
SETTINGS = '[agents.support]\nreference = "v1"\nbreaker = { max_repeats = 2 }'


def views(workspace):
    names = {
        "runs": "* EXCLUDE (received_at)",
        "steps": "*",
        "tool_calls": "*",
        "comparisons": "*",
        "findings": "*",
    }
    return {
        view: workspace.rows(f"SELECT {columns} FROM {view} ORDER BY ALL")
        for view, columns in names.items()
    }


@pytest.fixture(scope="module")
def in_one_request(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("whole"))
    workspace.configure(SETTINGS)
    workspace.add_spans(*TRAFFIC)
    assert workspace.rows("SELECT case_id, kind, turn FROM comparisons") == [
        ("case", "arguments", 3)
    ]
    assert workspace.rows("SELECT version, rule FROM findings JOIN runs USING (run_id)") == [
        ("v1", "repeated_across_turns")
    ]
    return views(workspace)


@settings(max_examples=example_count(12))
@given(st.permutations(TRAFFIC + TRAFFIC[::5]), st.integers(1, 6), st.sampled_from([0, 2**30]))
def test_any_order_of_arrival_gives_the_same_views(in_one_request, spans, size, cache_bytes):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(assembler, "_CACHE_BYTES", cache_bytes)
        workspace = Workspace(Path(folder))
        workspace.configure(SETTINGS)
        with Assembler(workspace.warehouse) as working:
            for first in range(0, len(spans), size):
                workspace.add_spans(*spans[first : first + size])
                working.assemble(FactReader(workspace.store).watermarks())
                working.tidy(idle=first % 3 == 0, grace_s=0)

        assert views(workspace) == in_one_request


def test_a_rebuild_in_small_batches_gives_the_same_views(in_one_request, workspace, monkeypatch):
    workspace.configure(SETTINGS)
    workspace.add_spans(*TRAFFIC)
    views(workspace)
    shutil.rmtree(workspace.store.root / "derived")
    monkeypatch.setattr(assembler, "_BATCH_BYTES", 2_000)

    assert views(workspace) == in_one_request


def test_turns_go_on_counting_when_the_history_is_trimmed(workspace):
    for number, message in enumerate(["first", "second", "second", "third"]):
        trace = f"{number + 1:032x}"
        workspace.add_spans(
            span(1, 0, number, number + 1, agent(conversation="c"), trace=trace),
            span(2, 1, number, number + 1, chat([text("user", message)]), trace=trace),
        )

    assert workspace.rows(
        "SELECT turn FROM steps JOIN runs USING (run_id) ORDER BY started_at"
    ) == [(1,), (2,), (2,), (3,)]


def test_the_default_reference_follows_a_version_that_arrives_late(workspace):
    workspace.add_spans(span(1, 0, 0, 9, agent(version=None)))
    assert workspace.report()["agents"][0]["reference"] == "unversioned"

    workspace.add_spans(span(2, 1, 1, 2, chat() | {attributes.AGENT_VERSION: "v1"}))
    assert workspace.report()["agents"][0]["reference"] == "v1"
