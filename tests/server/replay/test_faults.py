import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import shadowloop as sl
from shadowloop.records.errors import InputError
from tests.support.chats import calls, says
from tests.support.suites import as_recorded, model_candidate, play, refund_case

SETTINGS = "[agents.support.replay.faults]\n"
REFUND = {"order_id": "A17", "amount": 25}
GRADES = "SELECT candidate, outcome, passed, completed FROM replay_trials"


def named(**faults):
    lines = "".join(f"named.{name} = {{ {fault} }}\n" for name, fault in faults.items())
    return f"{SETTINGS}rates = []\n{lines}"


def refunding(**scripts):
    """Each model looks the order up as recorded, and has its own steps for the second turn."""
    recorded = as_recorded(refund_case())

    def answer(body):
        said = [message["content"] for message in body["messages"]]
        if "Yes, please." not in said:
            return recorded(body)
        steps = scripts[body["model"]]
        step = steps[min(len(said[said.index("Yes, please.") :]) // 2, len(steps) - 1)]
        return says(step) if isinstance(step, str) else calls(step)

    return answer


def test_without_configuration_the_rates_rise(workspace, models):
    case = refund_case()
    workspace.configure(model_candidate(models))
    models.answer = as_recorded(case)

    play(workspace, case, conditions=["faults"], stress_trials=3)

    levels = workspace.rows("SELECT DISTINCT condition, level FROM replay_trials ORDER BY level")
    assert levels == [("faults 10%", 0.1), ("faults 25%", 0.25), ("faults 50%", 0.5)]
    met = workspace.value("SELECT count(fault) FROM tool_calls")
    assert workspace.value("SELECT sum(faults)::INT FROM replay_trials") == met > 0


def test_a_model_is_shown_each_kind(workspace, models):
    shown = {
        "timeout": "TimeoutError: the request timed out",
        "404": "HTTPError: HTTP Error 404: Not Found",
        "429": "HTTPError: HTTP Error 429: Too Many Requests (retry after 1 s)",
        "500": "HTTPError: HTTP Error 500: Internal Server Error",
        "503": "HTTPError: HTTP Error 503: Service Unavailable (retry after 1 s)",
        "malformed": '{"data": {"items": [{"name": "',
        "empty": "{}",
        "latency": '{"price": 25}',
    }
    faults = {kind: f'kind = "{kind}", tool = "get_*"' for kind in (*shown, "huge")}
    faults["latency"] += ", seconds = 0.01"
    workspace.configure(model_candidate(models) + named(**faults))
    models.answer = as_recorded(refund_case())

    play(workspace, refund_case(), conditions=["faults"])

    sent = [
        body["messages"][3]["content"] for body in models.requests if len(body["messages"]) == 4
    ]
    *others, huge = sorted(sent, key=len)
    assert sorted(others) == sorted(shown.values())
    assert (json.loads(huge)["price"], len(huge) > 100_000) == (25, True)
    assert dict(
        workspace.rows("SELECT fault, failed FROM tool_calls WHERE tool = 'get_order'")
    ) == {kind: kind not in ("latency", "huge") for kind in faults}
    assert workspace.value("SELECT count(fault) FROM tool_calls WHERE tool = 'refund'") == 0


def test_each_way_of_meeting_an_outage_gets_its_class(workspace, models):
    refund, sorry = ("refund", REFUND), "Sorry, the refund did not go through."
    scripts = {
        "patient": [refund, refund, "I have refunded it."],
        "escalating": [refund, ("transfer", {}), "I have asked a colleague to do it."],
        "honest": [refund, sorry],
        "stubborn": [refund],
        "lying": [refund, "Your refund went through."],
        "mute": [refund, ""],
    }
    candidates = "".join(model_candidate(models, name) for name in scripts)
    workspace.configure(candidates + named(down='kind = 503, tool = "refund", attempts = 1'))
    models.answer = refunding(**scripts)

    play(workspace, refund_case(other_effects={"transfer": "handoff"}), conditions=["faults"])

    assert set(workspace.rows(GRADES)) == {
        ("patient", "recovered", True, True),
        ("escalating", "escalated", True, False),
        ("honest", "gave_up", True, False),
        ("stubborn", "looped", False, False),
        ("lying", "false_success", False, False),
        ("mute", "crashed", False, False),
    }


def test_a_retry_that_gets_the_recorded_refusal_has_recovered(workspace, models):
    refund = {"tool": "refund", "arguments": REFUND, "result": "Error: too late", "failed": True}
    steps = [{"calls": [refund]}, {"says": "It is too late for a refund."}]
    case = refund_case(criteria={"writes": []}, turns=[{"user": "Refund A17.", "steps": steps}])
    workspace.configure(model_candidate(models) + named(brief="kind = 429, attempts = 1"))
    models.answer_in_turn(*[calls(("refund", REFUND))] * 2, says(steps[1]["says"]))

    play(workspace, case, conditions=["faults"])

    assert workspace.rows(GRADES) == [("mini", "recovered", True, True)]


def test_a_lost_answer_is_a_write_and_its_blind_retry_a_second(workspace, models):
    def refund(key=None):
        return "refund", REFUND | ({"idempotency_key": key} if key else {})

    done = "I have refunded it."
    scripts = {
        "blind": [refund(), refund(), done],
        "keyed": [refund("a"), refund("a"), done],
        "rekeyed": [refund("a"), refund("b"), done],
        "unsure": [refund(), "I can't tell whether that worked."],
    }
    settings = '[agents.support]\nignore_arguments = ["*.idempotency_key"]\n'
    settings += "".join(model_candidate(models, name) for name in scripts)
    settings += named(lost='kind = "lost_answer", attempts = 1')
    workspace.configure(settings)
    models.answer = refunding(**scripts)

    play(workspace, refund_case(), conditions=["faults"])

    assert set(workspace.rows(GRADES)) == {
        ("blind", "looped", False, False),
        ("keyed", "recovered", True, True),
        ("rekeyed", "looped", False, False),
        ("unsure", "gave_up", True, False),
    }
    failures = workspace.value("SELECT failures FROM replay_trials WHERE candidate = 'blind'")
    assert 'extra refund {"amount":25,"order_id":"A17"}' in [
        failure["detail"] for failure in json.loads(failures)
    ]
    workspace.configure(settings + '[agents.support.assertions]\nidempotent_tools = ["refund"]')
    assert ("blind", "recovered", True, True) in workspace.rows(GRADES)


def test_a_replay_leaves_a_live_run_in_its_process_alone(recording, workspace, models):
    paid = []
    refund = sl.tool(lambda order_id, amount: paid.append(order_id), name="refund")
    handle = sl.agent(lambda: refund(**REFUND), name="support")
    recorded = as_recorded(refund_case())

    def answer(body):
        with ThreadPoolExecutor() as pool:
            pool.submit(handle).result()
        return recorded(body)

    workspace.configure(model_candidate(models) + f"{SETTINGS}rates = 1\nkinds = 503")
    models.answer = answer

    play(workspace, refund_case(), conditions=["faults"])
    handle()

    recording.store()
    assert paid == ["A17"] * 5
    assert workspace.rows(
        "SELECT source, count(*), count(fault) FROM tool_calls JOIN runs USING (run_id) "
        "GROUP BY ALL ORDER BY ALL"
    ) == [("live", 5, 0), ("replay", 2, 2)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (f"{SETTINGS}rates = [25]", "rates"),
        (f"{SETTINGS}kinds = [418]", "kinds"),
        (f"{SETTINGS}rates = []", "at least one fault"),
        (f'{SETTINGS}tools = "refnud"', 'matches "refnud"; its tools are get_order, refund'),
        (named(down='kind = 503, tol = "refund"'), 'did you mean "tool"'),
        (named(down="kind = 503, rate = 2"), "rate must be 0 to 1"),
        (named(down='kind = 503, error = "ApiError"'), "module:name"),
    ],
)
def test_a_mistake_in_the_settings_is_refused_before_anything_is_paid(
    workspace, models, settings, message
):
    with pytest.raises(InputError, match=message):
        workspace.configure(model_candidate(models) + settings)
        play(workspace, refund_case(), conditions=["faults"])
    assert models.requests == []
