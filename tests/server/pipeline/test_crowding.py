from shadowloop.server.normalize import steps
from shadowloop.server.pipeline import batch
from shadowloop.server.pipeline.assembler import rebuild
from shadowloop.server.pipeline.executor import LocalExecutor
from shadowloop.server.storage.fact_writer import FactWriter
from tests.support import otlp


def turn(number, agent="support", conversation="chat"):
    attributes = otlp.agent(agent, conversation=conversation)
    return otlp.span(1, 0, number, number + 1, attributes, trace=f"{number + 1:032x}")


def test_runs_past_a_full_conversation_stand_alone_and_reload_nothing(workspace, monkeypatch):
    query = "SELECT conversation_id, count(*) FROM runs GROUP BY ALL ORDER BY ALL"
    workspace.add_spans(*map(turn, range(1002)))
    assert workspace.rows(query) == [("chat", 1000), (None, 2)]

    loaded, load = [], LocalExecutor.load
    monkeypatch.setattr(
        LocalExecutor, "load", lambda self, places: loaded.extend(places) or load(self, places)
    )
    workspace.add_spans(turn(1002), turn(1003, conversation="another"))
    assert workspace.rows(query) == [("another", 1), ("chat", 1000), (None, 3)]
    assert loaded == []

    workspace.add_spans(turn(0), turn(1001))  # late spans move no run in or out
    assert workspace.rows(query) == [("another", 1), ("chat", 1000), (None, 3)]
    [note] = workspace.report()["notes"]
    assert note.startswith("3 runs shown in no conversation")
    assert "limit of 1,000 traces" in note


def test_agents_past_the_limit_share_a_name_unless_they_are_configured(workspace):
    workspace.configure("[agents.billing]")
    workspace.add_spans(turn(0, "x" * 201), *(turn(n, f"bot-{n}") for n in range(1, 1002)))
    assert workspace.value("SELECT count(DISTINCT agent) FROM runs") == 1001

    workspace.add_spans(turn(2000, "late"), turn(2001, "billing"), turn(2002, "bot-1"))
    assert workspace.rows(
        "SELECT agent, count(*) FROM runs GROUP BY ALL HAVING count(*) > 1 OR agent NOT LIKE 'bot-%' ORDER BY ALL"
    ) == [("(other)", 3), ("billing", 1), ("bot-1", 2)]
    [note] = workspace.report(agent="billing")["notes"]
    assert note.startswith('3 runs shown under the agent "(other)", past the limit of 1,000 agents')


def test_the_first_to_come_keep_their_places_through_compaction_and_a_rebuild(
    workspace, monkeypatch
):
    monkeypatch.setattr(batch, "MAX_AGENTS", 1)
    monkeypatch.setattr(batch, "MAX_CONVERSATION_TRACES", 1)
    query = "SELECT agent, conversation_id FROM runs ORDER BY started_at"
    expected = [("(other)", None), ("support", None), ("support", "z")]
    workspace.add_spans(turn(2, conversation="z"))
    workspace.add_spans(turn(0, "bot", conversation="a"), turn(1, conversation="z"))
    assert workspace.rows(query) == expected

    with FactWriter(workspace.store) as writer:
        assert writer.compact(idle=True)
    rebuild(workspace.warehouse)
    assert workspace.rows(query) == expected


def test_a_step_with_thousands_of_calls_reads_each_ones_arguments_twice(workspace, monkeypatch):
    numbers = range(2_000)
    reply = {
        "role": "assistant",
        "parts": [otlp.asks("t", {"n": n}, None)["parts"][0] for n in numbers],
    }
    ran = (
        otlp.span(3 + n, 1, 2, 3 + n, otlp.tool("t", {"n": 1_999 - n}, str(1_999 - n)))
        for n in numbers
    )
    workspace.add_spans(
        otlp.span(1, 0, 0, 9, otlp.agent()), otlp.span(2, 1, 0, 1, otlp.chat(reply=reply)), *ran
    )
    read, canonical = [], steps.canonical_arguments
    monkeypatch.setattr(
        steps, "canonical_arguments", lambda *call: read.append(1) or canonical(*call)
    )

    assert (
        workspace.value("SELECT count(*) FROM tool_calls WHERE (arguments->>'n') = result") == 2_000
    )
    assert len(read) <= 4_000
