import json
import random

import pytest

import shadowloop as sl
from shadowloop.records.errors import InputError
from shadowloop.server.config.root import parse_config
from shadowloop.server.gate.query import read_gate
from tests.support import airline, otlp
from tests.support.chats import says, transcript
from tests.support.processes import shadowloop
from tests.support.shadowed import AGENT, OTHER_WRITE, READ, START_S, WRITE


def command(agent, candidate, options, status):
    arguments = ["gate", "--agent", agent, "--candidate", candidate, *options]
    return json.loads(shadowloop(*arguments, "--json", status=status).stdout)


def estimates(gate_result):
    return {limit.name: limit.estimate for limit in gate_result.limits}


def test_the_public_candidates_that_are_worse_or_loop_are_not_promoted(data, tmp_path):
    options = ["--store", tmp_path / "store", "--config", data / "shadowloop.toml"]
    shadowloop("import", *data.glob("retail-gpt-*.gz"), *data.glob("telecom-*.gz"), *options)

    retail = command("retail", "gpt-4o-mini", options, status=1)
    assert retail["verdict"] == "reject"
    assert retail["success"] == pytest.approx(
        {"conversations": 115, "candidate": 49 / 115, "reference": 72 / 115}
    )
    telecom = shadowloop(
        "gate", "--agent", "telecom", "--candidate", "fine-tune", *options, status=3
    )
    assert telecom.stdout.startswith("Keep gpt-4.1 for now.")
    assert "repeated_call" in telecom.stdout
    assert "succeeded in 30 of 40 cases; gpt-4.1 succeeded in 18." in telecom.stdout


def test_on_resampled_airline_trials_gpt_4o_passes_and_an_agent_that_never_writes_fails(
    data, workspace
):
    workspace.configure((data / "shadowloop.toml").read_text())
    drawn = random.Random(0).choices(airline.deals(data), k=1500)
    runs = [run for deal in enumerate(drawn) for run in airline.dealt(*deal)]
    workspace.add_transcripts(
        *(run for run in runs if run["version"] != "idle" or run["case"] < 100)
    )

    assert command("airline", "again", workspace.options, status=0)["has_control"]
    idle = command("airline", "idle", workspace.options, status=1)
    assert ("missed_writes", "broken") in [
        (limit["name"], limit["status"]) for limit in idle["limits"]
    ]


def test_a_missing_or_empty_store_holds(workspace, tmp_path):
    missing = command("support", "v2", ["--store", tmp_path / "nowhere"], status=3)

    assert (missing["verdict"], (tmp_path / "nowhere").exists()) == ("hold", False)
    assert "There is no store" in missing["reasons"][0]
    assert command("support", "v2", workspace.options, status=3)["verdict"] == "hold"


@pytest.mark.parametrize(
    ("agent", "candidate", "reason"),
    [
        ("suport", "second", 'did you mean "support"?'),
        ("support", "secnd", 'did you mean "second"?'),
        ("support", "second", "that needs a shadow, or trials"),
        ("support", "v1", "is the reference"),
    ],
)
def test_a_candidate_with_nothing_to_judge_holds_and_says_why(workspace, agent, candidate, reason):
    workspace.add_transcripts(transcript(case=1), transcript(case=2, version="second"))
    gate_result = sl.open(workspace.store.root).gate(agent, candidate)

    assert gate_result.verdict == "hold"
    assert reason in gate_result.reasons[0]


@pytest.mark.parametrize(
    ("reference", "reason"),
    [("humna", 'did you mean "human"?'), ("human", 'Set reference = "human"')],
)
def test_a_reference_that_trials_cannot_be_compared_with_is_named(workspace, reference, reason):
    workspace.add_transcripts(transcript(case=1), transcript(case=1, version="v2"))

    result = read_gate(workspace.warehouse, "support", "v2", reference)

    assert reason in f"{result.reasons[0]} {result.next_step}"


def test_many_trials_of_one_case_are_one_piece_of_evidence(workspace):
    again = [transcript(WRITE, case=1, version="v2", trial=number) for number in range(300)]
    workspace.add_transcripts(transcript(WRITE, case=1), *again)
    gate_result = read_gate(workspace.warehouse, "support", "v2")

    assert (gate_result.verdict, gate_result.conversations.evidence) == ("hold", 1)


def test_more_trials_of_a_chat_do_not_water_down_a_rare_extra_write(workspace):
    quiet = [transcript(case=1, version="v2", trial=number) for number in range(3)]
    workspace.add_transcripts(transcript(case=1), transcript(WRITE, case=1, version="v2"), *quiet)

    assert estimates(read_gate(workspace.warehouse, "support", "v2"))["extra_writes"] == 1


def add_outcomes(workspace, outcomes):
    """The candidate leaves out the write in every case."""
    workspace.add_transcripts(
        *(transcript(WRITE, case=n, success=outcome[0]) for n, outcome in enumerate(outcomes)),
        *(
            transcript(case=n, version="v2", success=outcome[1])
            for n, outcome in enumerate(outcomes)
        ),
    )
    return read_gate(workspace.warehouse, "support", "v2")


def test_outcomes_decide_in_place_of_differences_and_a_missing_one_is_no_agreement(workspace):
    known = [(False, True), (False, True), (True, True), (False, False), (True, False)]
    gate_result = add_outcomes(workspace, [*known, (None, True), (True, None), (None, None)])

    assert "missed_writes" not in estimates(gate_result)
    assert estimates(gate_result)["lost_success"] == pytest.approx((-2 + 1 + 3) / 8)
    assert (gate_result.conversations.forgiven, gate_result.success.conversations) == (2, 5)
    assert gate_result.reviews.reviewable == 3


def test_a_few_outcomes_decide_their_own_cases_and_leave_the_rest_to_differences(workspace):
    gate_result = add_outcomes(workspace, [(False, True), *[(None, None)] * 3])
    missed = next(limit for limit in gate_result.limits if limit.name == "missed_writes")

    assert (missed.conversations, missed.estimate) == (3, 1)
    assert estimates(gate_result)["lost_success"] == -1 / 4


def test_a_minority_of_outcomes_that_show_it_to_be_better_stops_a_rejection(workspace):
    assert add_outcomes(workspace, [*[(False, True)] * 20, *[(None, None)] * 60]).verdict == "hold"


def test_every_trial_of_the_reference_counts_towards_its_success(workspace):
    workspace.add_transcripts(
        transcript(WRITE, case=1, trial=0, success=False),
        transcript(OTHER_WRITE, case=1, trial=1, success=True),
        transcript(case=1, version="v2", success=False),
    )

    assert estimates(read_gate(workspace.warehouse, "support", "v2"))["lost_success"] == 0.5


def test_a_stray_second_trial_is_no_control_and_shields_nobody(workspace):
    workspace.add_transcripts(
        *(transcript(WRITE, case=n) for n in range(30)),
        *(transcript(case=n, version="v2") for n in range(30)),
        transcript(READ, WRITE, case=0),
    )
    gate_result = read_gate(workspace.warehouse, "support", "v2")

    assert (gate_result.verdict, gate_result.has_control) == ("reject", False)


def test_a_live_trial_is_all_the_runs_of_its_conversation(workspace):
    workspace.configure(AGENT)

    def run(version, turn, calls):
        trace, at = f"{version[1]}{turn}" * 16, turn * 1000
        about = {**otlp.agent(version=version, conversation=version), "shadowloop.case": "one"}
        tools = [
            otlp.span(2 + n, 1, at + n, at + n + 1, otlp.tool("get_order", {}, "same"), trace=trace)
            for n in range(calls)
        ]
        return [otlp.span(1, None, at, at + 20, about, trace=trace), *tools]

    workspace.add_spans(*run("v1", 0, 1), *run("v2", 0, 1), *run("v2", 1, 12))
    early, late = (
        read_gate(workspace.warehouse, "support", "v2", now_s=START_S + s) for s in (2000, 10**7)
    )

    assert (early.conversations.waiting, late.conversations.settled) == (1, 1)
    assert estimates(late)["added_trips"] == 1
    assert not any("quiet" in reason for reason in late.reasons)


def test_trials_are_not_promoted_on_replies_that_nobody_judged(workspace):
    runs = [transcript(WRITE, case=n, version=v) for v in ("v1", "v2") for n in range(200)]
    for run in runs[200:]:
        run["messages"][-1] = says("Go away.")
    workspace.add_transcripts(*runs)
    gate_result = read_gate(workspace.warehouse, "support", "v2")

    assert (gate_result.verdict, gate_result.conversations.unjudged_replies) == ("hold", 200)


def test_writes_whose_arguments_were_not_captured_are_not_known_to_be_the_same(workspace):
    def run(version, number):
        trace = f"{version[1]}{number:031x}"
        about = {**otlp.agent(version=version), "shadowloop.case": str(number)}
        call = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "refund"}
        return otlp.span(1, None, 0, 2, about, trace=trace), otlp.span(
            2, 1, 0, 1, call, trace=trace
        )

    workspace.configure(AGENT)
    workspace.add_spans(*(span for v in ("v1", "v2") for n in range(200) for span in run(v, n)))
    gate_result = read_gate(workspace.warehouse, "support", "v2")

    assert (gate_result.verdict, gate_result.conversations.compared) == ("hold", 200)
    assert "their content is captured" in gate_result.next_step


def test_a_gate_with_every_limit_off_promotes_nothing(workspace):
    keys = ["promote_below", "max_handoff_change", "max_added_failures", "max_added_trips"]
    keys.append("max_added_assertion_failures")
    workspace.configure("[agents.support.gate]\n" + "".join(f"{key} = false\n" for key in keys))
    workspace.add_transcripts(transcript(WRITE, case=1), transcript(WRITE, case=1, version="v2"))

    assert read_gate(workspace.warehouse, "support", "v2").verdict == "hold"


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"promote_below": 0.3}, 'is above "reject_above"'),
        ({"settle_after_s": 10**6}, 'is above "longest_wait_s"'),
        ({"max_cost_ratio": True}, "give a number, or false"),
        ({"max_added_trips": 0}, "greater than 0"),
        ({"evidence": "write"}, "'writes'"),
    ],
)
def test_limits_that_make_no_sense_are_refused(table, message):
    with pytest.raises(InputError, match=message):
        parse_config({"agents": {"support": {"gate": table}}})
