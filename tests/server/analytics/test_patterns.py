from shadowloop.server.shadowing.backfill import backfill
from tests.support.chats import calls, says, transcript
from tests.support.model_server import Raw

LOOK = ("get_order", {})


def refund(amount, to="card"):
    return "refund", {"amount": amount, "to": to}


def test_divergences_are_grouped_whatever_their_values_and_ranked_by_cases(workspace):
    workspace.configure('[agents.support]\nread_tools = ["get_*"]\nhandoff_tools = ["transfer"]')
    v2 = [
        [LOOK, refund(6)],
        [LOOK, refund(7)],
        [refund(8)],
        [("transfer", {})],
        [("transfer", {})],
        [LOOK, refund(6, "cash")],
        [LOOK, ("cancel", {})],
        [LOOK, refund(6), refund(7)],
        [LOOK, refund(5)],
    ]
    workspace.add_transcripts(
        *(transcript(LOOK, refund(5), case=n, trial=0) for n in range(9)),
        *(transcript(LOOK, refund(5 + (n == 0)), case=n, trial=1) for n in range(4)),
        *(transcript(*made, case=n, version="v2") for n, made in enumerate(v2)),
    )

    first, second, *rest = workspace.report()["agents"][0]["divergence"][0]["patterns"]

    keys = ("description", "cases", "parts_at_step", "control_cases", "noise_floor")
    assert [tuple(pattern[key] for key in keys) for pattern in (first, second)] == [
        ("calls refund with different amount", 3, 2, 1, 0.25),
        ("hands off where v1 called refund", 2, 1, 0, 0.0),
    ]
    assert [example["case_id"] for example in first["examples"]] == ["0", "1", "2"]
    assert {pattern["description"] for pattern in rest} == {
        "calls refund with different amount and to",
        "adds cancel; leaves out refund",
        "calls refund more often and with other arguments",
    }


def test_steps_of_one_case_are_one_case_and_failures_go_by_their_reason(workspace, models):
    workspace.configure(f'[agents.support.candidates.mini]\nmodel = "m"\nbase_url = "{models.url}"')
    workspace.add_transcripts(transcript(LOOK, LOOK, LOOK, LOOK, case="a"))
    garbled = calls(LOOK)
    garbled["tool_calls"][0]["function"]["arguments"] = '{"id": '
    answers = {1: says("x"), 3: says("y"), 5: Raw(400), 7: garbled, 9: calls(refund(5))}
    models.answer = lambda body: answers[len(body["messages"])]

    backfill(workspace.warehouse, "support", "mini")

    assert {
        pattern["description"]: (pattern["cases"], pattern["pairs"], pattern["control_cases"])
        for pattern in workspace.report()["agents"][0]["divergence"][0]["patterns"]
    } == {
        "replies where v1 called get_order": (1, 2, None),
        "gives no answer: HTTP 400: refused": (1, 1, None),
        "calls get_order with different arguments": (1, 1, None),
        "calls refund, where v1 replied": (1, 1, None),
    }
