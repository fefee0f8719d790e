import json
import random

import pytest

import shadowloop as sl
from shadowloop.analytics.gate.reading import read_gate
from shadowloop.records.config import parse_config
from shadowloop.records.errors import InputError
from tests.support import airline, otlp
from tests.support.chats import transcript
from tests.support.processes import shadowloop
from tests.support.shadowed import AGENT, OTHER_WRITE, READ, START_S, WRITE


def command(agent, candidate, options, status):
    arguments = ["gate", "--agent", agent, "--candidate", candidate, *options]
    return json.loads(shadowloop(*arguments, "--json", status=status).stdout)


def estimates(ruling):
    return {each.name: each.estimate for each in ruling.limits}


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
    assert telecom.stdout.startswith("hold: fine-tune against gpt-4.1")
    assert "repeated_call" in telecom.stdout
    assert "succeeded in 75.0% and the reference in 45.0%" in telecom.stdout


def test_on_resampled_airline_trials_gpt_4o_passes_and_an_agent_that_never_writes_fails(
    data, workspace
):
    workspace.configure((data / "shadowloop.toml").read_text())
    drawn = random.Random(0).choices(airline.deals(data), k=3000)
    runs = [run for deal in enumerate(drawn) for run in airline.dealt(*deal)]
    runs = [run for run in runs if run["version"] != "idle" or run["case"] < 1000]
    shadowloop("import", workspace.write(*runs), *workspace.options)

    assert command("airline", "again", workspace.options, status=0)["has_control"]
    assert command("airline", "idle", workspace.options, status=1)["reasons"][0].startswith(
        "missed"
    )


def test_a_missing_or_empty_store_holds(workspace, tmp_path):
    missing = command("support", "v2", ["--store", tmp_path / "nowhere"], status=3)

    assert (missing["verdict"], (tmp_path / "nowhere").exists()) == ("hold", False)
    assert "there is no store" in missing["reasons"][0]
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
    ruling = sl.open(workspace.store.root).gate(agent, candidate)

    assert ruling.verdict == "hold"
    assert reason in ruling.reasons[0]


@pytest.mark.parametrize(
    ("reference", "reason"),
    [("humna", 'did you mean "human"?'), ("human", 'set reference = "human"')],
)
def test_a_reference_that_trials_cannot_be_compared_with_is_named(workspace, reference, reason):
    workspace.add_transcripts(transcript(case=1), transcript(case=1, version="v2"))

    assert reason in read_gate(workspace.derived, "support", "v2", reference).reasons[0]


def test_many_trials_of_one_case_are_one_piece_of_evidence(workspace):
    again = [transcript(WRITE, case=1, version="v2", trial=number) for number in range(300)]
    workspace.add_transcripts(transcript(WRITE, case=1), *again)
    ruling = read_gate(workspace.derived, "support", "v2")

    assert (ruling.verdict, ruling.conversations.evidence) == ("hold", 1)


def test_more_trials_of_a_chat_do_not_water_down_a_rare_extra_write(workspace):
    quiet = [transcript(case=1, version="v2", trial=number) for number in range(3)]
    workspace.add_transcripts(transcript(case=1), transcript(WRITE, case=1, version="v2"), *quiet)

    assert estimates(read_gate(workspace.derived, "support", "v2"))["extra_writes"] == 1


def test_only_a_difference_in_which_the_candidate_alone_succeeded_is_forgiven(workspace):
    outcomes = [(False, True), (True, True), (False, False), (True, False), (None, True)]
    workspace.add_transcripts(
        *(transcript(WRITE, case=n, success=each[0]) for n, each in enumerate(outcomes)),
        *(transcript(case=n, version="v2", success=each[1]) for n, each in enumerate(outcomes)),
    )
    ruling = read_gate(workspace.derived, "support", "v2")

    assert estimates(ruling)["missed_writes"] == pytest.approx(4 / 5)
    assert (ruling.conversations.forgiven, ruling.success.conversations) == (1, 4)


def test_a_control_that_alone_succeeded_does_not_raise_the_floor(workspace):
    workspace.add_transcripts(
        transcript(WRITE, case=1, trial=0, success=False),
        transcript(OTHER_WRITE, case=1, trial=1, success=True),
        transcript(case=1, version="v2", success=False),
    )

    assert estimates(read_gate(workspace.derived, "support", "v2"))["missed_writes"] == 1


def test_a_stray_second_trial_is_no_control_and_shields_nobody(workspace):
    workspace.add_transcripts(
        *(transcript(WRITE, case=n) for n in range(30)),
        *(transcript(case=n, version="v2") for n in range(30)),
        transcript(READ, WRITE, case=0),
    )
    ruling = read_gate(workspace.derived, "support", "v2")

    assert (ruling.verdict, ruling.has_control) == ("reject", False)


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
        read_gate(workspace.derived, "support", "v2", now_s=START_S + s) for s in (2000, 10**7)
    )

    assert (early.conversations.waiting, late.conversations.settled) == (1, 1)
    assert estimates(late)["added_trips"] == 1
    assert not any("quiet" in reason for reason in late.reasons)


def test_trials_are_not_promoted_on_replies_that_nobody_judged(workspace):
    workspace.configure(
        '[agents.support.gate]\nevidence = "replies"\npromote_below = 0.2\n'
        "max_handoff_change = false\nmax_added_failures = false\nmax_added_trips = false"
        "\nmax_added_assertion_failures = false"
    )
    workspace.add_transcripts(
        *(transcript(WRITE, case=n, version=v) for v in ("v1", "v2") for n in range(40))
    )
    ruling = read_gate(workspace.derived, "support", "v2")

    assert (ruling.verdict, ruling.conversations.unjudged_replies) == ("hold", 40)


def test_a_gate_with_every_limit_off_promotes_nothing(workspace):
    keys = ["promote_below", "max_handoff_change", "max_added_failures", "max_added_trips"]
    keys.append("max_added_assertion_failures")
    workspace.configure("[agents.support.gate]\n" + "".join(f"{key} = false\n" for key in keys))
    workspace.add_transcripts(transcript(WRITE, case=1), transcript(WRITE, case=1, version="v2"))

    assert read_gate(workspace.derived, "support", "v2").verdict == "hold"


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
