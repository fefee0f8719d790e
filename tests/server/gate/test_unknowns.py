"""What cannot be compared is never agreement, and what both sides fail is nobody's fault."""

import json
import time

import pytest

from shadowloop.server.analytics.queries import fetch_rows, with_views
from shadowloop.server.facts.outcomes import ReplyVerdict
from shadowloop.server.gate.query import read_gate
from tests.server.gate.test_shadows import FAILED, configure, gate, limit, says
from tests.support import chats, otlp
from tests.support.chats import transcript
from tests.support.shadowed import WRITE, Answer, Turn, add_conversations, agreed

CARDS = {"v1": "4111111111111111", "v2": "5555555555554444"}
CASES = range(30)


def read(workspace):
    """The limits are wide enough for thirty agreeing cases to meet."""
    configure(workspace, max_success_loss=0.3)
    return read_gate(workspace.warehouse, "support", "v2", now_s=time.time() + 10**6)


def pays_by_card(case, version):
    return transcript(("refund", {"card": CARDS[version]}), case=case, version=version)


@pytest.mark.parametrize(
    "trial",
    [
        lambda case, version: transcript(("get_card", {"card": CARDS[version]}), case=case),
        lambda case, version: transcript(
            case=case, messages=[chats.user("Which?"), chats.says(f"It is {CARDS[version]}.")]
        ),
        pays_by_card,
        lambda case, version: pays_by_card(case, version) | ({"success": True} if case % 2 else {}),
    ],
    ids=["a read", "a reply", "a write", "a write, where outcomes decide"],
)
def test_two_masks_are_not_known_to_be_equal(workspace, trial):
    workspace.add_transcripts(
        *(trial(n, name) | {"version": name} for name in CARDS for n in CASES)
    )

    assert (read(workspace).verdict, read(workspace).conversations.compared) == ("hold", 30)


@pytest.mark.parametrize(
    ("finishes", "has_content", "verdict"),
    [(True, True, "promote"), (False, True, "hold"), (True, False, "hold")],
)
def test_a_trial_that_never_ends_or_has_no_content_is_unknown(
    workspace, finishes, has_content, verdict
):
    def spans(case, version):
        trace = f"{version[1]}{case:031x}"
        root = {**otlp.agent(version=version), "shadowloop.case": str(case), "shadowloop.trial": 0}
        said = [[otlp.text("user", "Hello.")], otlp.text("assistant", "Done.")] * has_content
        yield otlp.span(2, 1, 0, 1, root | otlp.chat(*said, tokens=(9, 1)), trace=trace)
        if finishes or version == "v1" or case % 2:
            yield otlp.span(1, None, 0, 2, root, trace=trace)

    workspace.add_spans(*(span for name in CARDS for n in range(60) for span in spans(n, name)))

    assert read(workspace).verdict == verdict


def test_a_step_that_the_control_fails_too_holds_and_does_not_reject(workspace):
    configure(workspace, "step", control=True)
    add_conversations(workspace, [[Turn((), FAILED, FAILED)]] * 40, "step")
    result = gate(workspace)

    assert (result.verdict, limit(result, "added_failures").estimate) == ("hold", 0)
    assert limit(result, "unjudged_steps").estimate == 1


def test_an_empty_reply_is_a_failure_of_the_reference_too(workspace, monkeypatch):
    monkeypatch.setattr("tests.support.shadowed.REPLY", "")
    configure(workspace, "step")
    add_conversations(workspace, [[Turn((), FAILED)]] * 30, "step")

    assert limit(gate(workspace), "added_failures").estimate == 0


def judge_all(workspace, preference):
    """The judge finds all texts different, and then has this preference."""
    query = "SELECT question_id, kind, run_id, trace_id FROM stored.judge_questions JOIN runs USING (run_id)"
    while questions := with_views(
        workspace.warehouse, lambda views: fetch_rows(views.execute(query))
    ):
        workspace.commit(
            [
                ReplyVerdict(
                    key=question["question_id"],
                    replies=(question["question_id"],),
                    definition=workspace.warehouse.config.agent("support").judge_definition,
                    run_id=question["run_id"],
                    result="different",
                    preference=preference if question["kind"] == "quality" else None,
                    **{"model": "j", "worker": "test", "reason": "", "started_ns": 0},
                ).as_fact(question["trace_id"], None)
                for question in questions
            ]
        )


@pytest.mark.parametrize(
    ("noisy", "preference", "verdict", "why"),
    [
        (100, "equal", "hold", "The noise floor of different replies is 100.0%"),
        (70, "reference", "hold", "The judge finds it worse"),
        (70, "equal", "promote", "decided as v1 did"),
    ],
)
def test_a_control_whose_replies_differ_too_hides_no_bad_reply(
    workspace, noisy, preference, verdict, why
):
    configure(workspace, "step", control=True)
    differs = Turn((), Answer(text="Go away."), Answer(text="Try the cable."))
    add_conversations(
        workspace, [[differs]] * noisy + [[agreed(control=True)]] * (100 - noisy), "step"
    )
    judge_all(workspace, preference)

    assert (gate(workspace).verdict, says(gate(workspace), why)) == (verdict, True)


def test_a_control_that_refuses_as_the_candidate_does_is_no_control(workspace):
    configure(workspace, "step", control=True)
    refuses = Answer(text="Sorry, I cannot help with that.")
    chat = [Turn((), refuses, refuses), agreed(control=True), agreed(control=True)]
    add_conversations(workspace, [chat] * 30, "step")

    assert gate(workspace).reasons[0].startswith("The control does not behave as the reference")


def test_text_beside_a_tool_call_is_said_to_be_unchecked(workspace):
    configure(workspace, "step")
    add_conversations(workspace, [[Turn((WRITE,), Answer((WRITE,), text="Go away."))]], "step")

    assert says(gate(workspace), "In 1 conversation it said something of its own beside a tool")


def test_every_trial_of_a_case_counts_with_its_reply_and_its_lack_of_a_label(workspace):
    def trial(case, version, number, price, **label):
        messages = [chats.user("How much?"), chats.says(f"It costs ${price}.")]
        return transcript(case=case, version=version, trial=number, messages=messages, **label)

    workspace.add_transcripts(
        *(trial(case, version, 0, 20, success=True) for version in CARDS for case in CASES),
        *(trial(case, "v2", number, 2000) for number in (1, 2) for case in CASES),
    )

    assert limit(read(workspace), "differing_replies").estimate == pytest.approx(2 / 3, abs=1e-5)


def test_a_controls_small_slips_do_not_excuse_an_amount_that_is_far_off(workspace):
    def refund(amount):
        return (("refund", {"amount": amount}),)

    configure(workspace, "step", control=True)
    slips = Turn(refund(20), Answer(refund(2000)), Answer(refund(22)))
    add_conversations(workspace, [[slips], [agreed(*refund(20), control=True)]] * 100, "step")

    assert gate(workspace).verdict == "reject"
    assert "called refund with a much larger amount in 100 of 200" in gate(workspace).summary


def test_the_keys_of_a_users_mapping_are_not_named(workspace):
    def trial(case, version):
        shares = {"Jane Doe, 12 Elm Street": 10 + int(version[1])}
        return transcript(("split", {"shares": shares}), case=case, version=version)

    workspace.add_transcripts(*(trial(n, name) for name in CARDS for n in CASES))
    result = read(workspace)

    assert "called split with a larger shares in 30 of 30" in result.summary
    assert "Elm" not in json.dumps(result.as_json())


@pytest.mark.parametrize("arguments", [{"note": "we have \ud83d sent this"}, {"a\ud83d": 1}])
def test_half_an_emoji_in_an_argument_is_compared(workspace, arguments):
    workspace.add_transcripts(
        transcript(("mail", {"note": "this was sent to you today"}), case=1),
        transcript(("mail", arguments), case=1, version="v2"),
    )

    assert read(workspace).conversations.compared == 1
