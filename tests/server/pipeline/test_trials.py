import pytest

from tests.support.chats import calls, result, says, transcript, usage, user
from tests.support.otlp import agent, chat, span, text, tool

REFUND, LOOKUP, HANDOFF = ("refund", {"amount": 5}), ("get_order", {}), ("transfer", {})
PAIRS = "SELECT reference, candidate, kind FROM comparisons ORDER BY ALL"


def test_the_lowest_trial_is_the_reference_whenever_it_arrives(workspace):
    workspace.add_transcripts(
        transcript(case="a", trial=1), transcript(REFUND, case="a", version="v2")
    )
    assert workspace.rows(PAIRS) == [("v1", "v2", "action")]

    workspace.add_transcripts(transcript(REFUND, case="a", trial=0))
    assert workspace.rows(PAIRS) == [("v1", "v1", "action"), ("v1", "v2", "same")]


def test_the_configuration_changes_the_views_with_no_new_import(workspace):
    workspace.add_transcripts(
        transcript(LOOKUP, REFUND, case="a", version="old"),
        transcript(REFUND, HANDOFF, case="a", version="new"),
    )
    assert workspace.rows(PAIRS) == [("old", "new", "tool")]

    workspace.configure(
        '[agents.support]\nreference = "new"\nread_tools = ["get_*"]\nhandoff_tools = ["transfer"]'
    )
    assert workspace.rows(
        "SELECT reference, kind, mode, step, same_path, reference_handoff, candidate_handoff FROM comparisons"
    ) == [("new", "same", "run", None, False, True, False)]


def test_a_refused_write_does_not_count_and_a_double_one_does(workspace):
    refused = [
        user("x"),
        calls(REFUND),
        {"role": "tool", "content": "Error: no"},
        calls(REFUND),
        result("ok"),
    ]
    workspace.configure('[agents.support]\nerror_pattern = "^Error"')
    workspace.add_transcripts(
        transcript(REFUND, case="a"),
        transcript(case="a", version="retried", messages=refused),
        transcript(REFUND, REFUND, case="a", version="twice"),
    )

    assert workspace.rows(PAIRS) == [("v1", "retried", "same"), ("v1", "twice", "tool")]


def test_a_result_belongs_to_the_nearest_unanswered_call_with_its_id(workspace):
    messages = [
        user("x"),
        calls(("a", {}, "id")),
        calls(("b", {}, "id"), ("c", {}, "id")),
        result("1", "id"),
        result("2", "id"),
    ]
    workspace.add_transcripts(transcript(messages=messages))

    assert workspace.rows("SELECT tool, result FROM tool_calls ORDER BY position") == [
        ("a", None),
        ("b", "1"),
        ("c", "2"),
    ]


def test_a_transcripts_times_and_usage(workspace):
    def at(second):
        return {"timestamp": f"2026-01-01T00:00:{second:02}Z"}

    messages = [
        says("hi", **at(0)),
        user("x", **at(10)),
        calls(LOOKUP, usage=usage(70, 3), **at(12)),
        result("ok", **at(17)),
        says("bye", **at(18)),
    ]
    workspace.add_transcripts(transcript(messages=messages))

    assert workspace.rows("SELECT duration_s, input_tokens, peak_context_tokens FROM runs") == [
        (18.0, None, 70)  # The last step reports no usage, so 70 is not the total.
    ]
    assert workspace.rows(
        "SELECT turn, duration_s, model_s, tokens_estimated FROM steps ORDER BY step"
    ) == [
        (0, None, None, True),
        (1, 7.0, 2.0, False),
        (1, 1.0, 1.0, True),
    ]
    assert workspace.value("SELECT duration_s FROM tool_calls") == 5.0


@pytest.mark.parametrize(
    ("last", "totals"),
    [
        (usage(400, 10), (800, 20, pytest.approx(0.0022))),
        ({"prompt_tokens": 400}, (800, None, None)),
        (None, (None, None, None)),
    ],
)
def test_a_runs_totals_are_unknown_if_a_part_is(workspace, last, totals):
    look_up = calls(LOOKUP, usage=usage(400, 10))
    messages = [says("hi"), user("x"), look_up, result("ok"), says("bye", usage=last)]
    workspace.add_transcripts(transcript(model="gpt-4o", messages=messages))

    assert workspace.rows("SELECT input_tokens, output_tokens, cost_usd FROM runs") == [totals]


def live(workspace, number, version, conversation, *, turn=1, refunds=False, trial=None, **more):
    trace = f"{number:032x}"
    root = agent("support", version, conversation) | {
        "shadowloop.case": "a",
        "shadowloop.trial": trial,
    }
    workspace.add_spans(
        span(1, 0, number, number + 1, root, trace=trace, **more),
        span(
            2,
            1,
            number,
            number + 0.1,
            chat([text("user", str(earlier)) for earlier in range(turn)]),
            trace=trace,
        ),
        *([span(3, 1, number + 0.2, number + 1, tool(*REFUND), trace=trace)] if refunds else []),
    )


def test_all_the_runs_of_a_conversation_are_one_trial(workspace):
    live(workspace, 1, "v1", "c1")
    live(workspace, 2, "v1", "c1", turn=2, refunds=True)
    live(workspace, 3, "v2", "c1", turn=3)  # a deployment in mid-conversation
    assert workspace.rows(PAIRS) == []

    live(workspace, 4, "v2", "c2", refunds=True)
    assert workspace.rows(PAIRS) == [("v1", "v2", "same")]


def test_numbered_trials_that_share_a_conversation_id_stay_apart(workspace):
    for number, (version, trial) in enumerate([("v1", 0), ("v1", 1), ("v2", 0)], start=1):
        live(workspace, number, version, "c", refunds=True, trial=trial)

    assert workspace.rows(PAIRS) == [("v1", "v1", "same"), ("v1", "v2", "same")]


def test_a_candidate_that_crashed_has_failed(workspace):
    live(workspace, 1, "v1", "c1")
    live(workspace, 2, "v2", "c2", status={"code": 2})

    assert workspace.rows("SELECT kind, diverged FROM comparisons") == [("failed", True)]


def test_a_sub_agent_called_twice_in_a_run_is_not_its_own_control(workspace):
    workspace.add_spans(
        span(1, 0, 0, 9, agent("lead") | {"shadowloop.case": "a"}),
        span(2, 1, 1, 2, agent("booker")),
        span(3, 2, 1, 2, tool("book", {"leg": 1})),
        span(4, 1, 3, 4, agent("booker")),
        span(5, 4, 3, 4, tool("book", {"leg": 2})),
    )

    assert workspace.rows(PAIRS) == []
