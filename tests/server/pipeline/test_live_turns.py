"""A running assembler settles only a conversation's new turns, and gets a rebuild's answers."""

import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from shadowloop.server.checks.runner import CheckedConversation
from shadowloop.server.pipeline.assembler import Assembler, rebuild
from shadowloop.server.storage.fact_reader import FactReader
from tests.support.examples import example_count
from tests.support.otlp import agent, asks, chat, span, text, tool
from tests.support.workspace import Workspace

RULES = """
[agents.support]
breaker = { max_repeats = 2 }
assertions.order = { first = "get_order", then = "refund" }
"""
ORDER = {"order_id": "W1234567"}


def turn(number, chosen, outcome="done"):
    """Its spans in the order in which they end."""
    at, question = 10 * number, [text("user", f"Question {number}")]
    spans = [
        span(2, 1, at + 1, at + 2, chat(question, asks(chosen, ORDER), (100, 10))),
        span(3, 1, at + 2, at + 3, tool(chosen, ORDER, outcome, "call_1")),
        span(4, 1, at + 4, at + 5, chat(question, text("assistant", "I have refunded it."))),
        span(1, 0, at, at + 6, agent(conversation="c1")),
    ]
    named = {"key": "gen_ai.conversation.id", "value": {"stringValue": "c1"}}
    name = {"key": "gen_ai.agent.name", "value": {"stringValue": "support"}}
    version = {"key": "gen_ai.agent.version", "value": {"stringValue": "v1"}}
    return [
        span
        | {
            "traceId": f"{number + 1:032x}",
            "attributes": [*span["attributes"], named, name, version],
        }
        for span in spans
    ]


def arrive(workspace, requests):
    with Assembler(workspace.warehouse) as assembler:
        for spans in requests:
            workspace.add_spans(*spans)
            assembler.assemble(FactReader(workspace.store).watermarks())


def answers(workspace):
    queries = "FROM findings ORDER BY ALL", "SELECT run_id, step, turn FROM steps ORDER BY ALL"
    return [workspace.rows(query) for query in queries]


TURNS = st.tuples(st.sampled_from(["get_order", "refund"]), st.sampled_from(["done", "Error: no"]))


@settings(max_examples=example_count(12))
@given(st.lists(TURNS, min_size=2, max_size=4), st.sets(st.integers(0, 15), max_size=2))
def test_spans_that_come_two_by_two_and_some_late_give_a_rebuilds_answers(turns, late):
    spans = [span for number, made in enumerate(turns) for span in turn(number, *made)]
    spans = [span for _, span in sorted(enumerate(spans), key=lambda pair: pair[0] in late)]
    with tempfile.TemporaryDirectory() as folder:
        workspace = Workspace(Path(folder))
        workspace.configure(RULES)
        arrive(workspace, [spans[at : at + 2] for at in range(0, len(spans), 2)])
        live = answers(workspace)

        rebuild(workspace.warehouse)

        assert live == answers(workspace)


def test_a_complete_turn_is_checked_once_however_many_follow(workspace, monkeypatch):
    checked, check = [], CheckedConversation.check

    def noting(dialogue, run):
        checked.append((int(run.trace_id, 16), run.complete))
        return check(dialogue, run)

    monkeypatch.setattr(CheckedConversation, "check", noting)
    workspace.configure(RULES)
    turns = [turn(number, "refund") for number in range(3)]

    arrive(workspace, [part for spans in turns for part in (spans[:2], spans[2:])])

    assert checked == [(number, whole) for number in (1, 2, 3) for whole in (False, True)]
    assert (
        workspace.value("SELECT count(*) FROM findings WHERE rule = 'repeated_across_turns'") == 1
    )
