import json
import time
from dataclasses import replace

import pytest

from shadowloop.server.comparison.divergence import is_sampled
from shadowloop.server.gate import wording
from shadowloop.server.gate.query import read_gate
from tests.support import otlp
from tests.support.chats import transcript
from tests.support.shadowed import (
    AGENT,
    HANDOFF,
    OTHER_WRITE,
    PRIVATE,
    READ,
    START_S,
    WRITE,
    Answer,
    Turn,
    add_conversations,
    agreed,
)

HOUR = 3600
FAILED, SKIPPED = Answer(result="failed"), Answer(result="skipped")
KINDS = {"run": 'entry = "support:v2"', "step": 'model = "new"'}
CONTROLS = {"run": 'control = "support:v1"', "step": "control = true"}
# Wide enough for twenty conversations to meet.
WIDE = {
    "promote_below": 0.3,
    "reject_above": 0.3,
    "max_handoff_change": 0.3,
    "max_added_failures": 0.3,
    "max_added_trips": 0.3,
    "max_added_assertion_failures": 0.3,
    "max_cost_ratio": 3,
    "max_latency_ratio": 3,
}
both_modes = pytest.mark.parametrize("mode", ["step", "run"])


def configure(workspace, mode="run", control=False, candidate="", **limits):
    keys = "".join(f"{key} = {json.dumps(value)}\n" for key, value in (WIDE | limits).items())
    workspace.configure(
        f"{AGENT}{CONTROLS[mode] if control else ''}\n"
        f"[agents.support.candidates.v2]\n{KINDS[mode]}\n{candidate}\n[agents.support.gate]\n{keys}"
    )


def gate(workspace, after_s=HOUR, reference=None):
    gate_result = read_gate(workspace.warehouse, "support", "v2", reference, START_S + after_s)
    assert PRIVATE not in json.dumps(gate_result.as_json(), allow_nan=False)
    return gate_result


def limit(gate_result, name):
    return next(limit for limit in gate_result.limits if limit.name == name)


def says(gate_result, words):
    return any(
        words in said
        for said in (*gate_result.reasons, *gate_result.not_checked, gate_result.next_step or "")
    )


@both_modes
def test_each_conversation_that_wrote_counts_once_in_each_direction(workspace, mode):
    configure(workspace, mode)
    missed, changed = Turn((WRITE,), Answer()), Turn((WRITE,), Answer((OTHER_WRITE,)))
    looks_elsewhere, adds = Turn((READ,), Answer()), Turn((), Answer((WRITE,)))
    chats = [[missed] * 3, [missed], [changed], [adds], [agreed(WRITE)], *[[looks_elsewhere]] * 5]
    add_conversations(workspace, chats, mode)
    gate_result = gate(workspace)

    assert limit(gate_result, "missed_writes").estimate == pytest.approx(3 / 5)
    assert limit(gate_result, "extra_writes").estimate == pytest.approx(2 / 5)
    assert limit(gate_result, "missed_reads").estimate == pytest.approx(5 / 10)
    assert (gate_result.conversations.compared, gate_result.conversations.evidence) == (10, 5)
    assert says(gate_result, "There is no control")
    assert limit(gate_result, "added_trips").status == (
        "no_data" if mode == "step" else "undecided"
    )


@both_modes
def test_the_control_counts_only_where_it_answered_and_the_candidate_was_judged(workspace, mode):
    configure(workspace, mode, control=True, min_coverage=False)
    same = Answer((WRITE,))
    chats = [
        [Turn((WRITE,), Answer(), Answer())],
        [Turn((WRITE,), Answer(), FAILED)],
        [Turn((WRITE,), SKIPPED, Answer()), agreed(WRITE, control=True)],
        [Turn((WRITE,), same, same)],
        [Turn((WRITE,), None, Answer())],
    ]
    add_conversations(workspace, chats, mode)
    gate_result = gate(workspace)

    missed = limit(gate_result, "missed_writes")
    # The skipped write counts as missed, and the control's answer to it does not excuse that.
    assert (missed.conversations, missed.noise_floor, missed.estimate) == (4, 0.25, 0.5)
    assert says(gate_result, "The control failed or is missing in 25.0%")


def test_an_outage_of_the_control_rejects_nobody(workspace):
    configure(workspace, control=True)
    add_conversations(workspace, [[Turn((WRITE,), Answer(), FAILED)]] * 40)

    assert gate(workspace).verdict == "hold"


def test_a_floor_that_nobody_could_pass_is_a_hold(workspace):
    configure(workspace, control=True)
    changed = Answer((OTHER_WRITE,))
    add_conversations(workspace, [[Turn((WRITE,), changed, changed)]] * 20)
    gate_result = gate(workspace)

    assert gate_result.verdict == "hold"
    assert gate_result.reasons[0].startswith("The noise floor of missed writes is 100.0%")


def test_conversations_count_once_idle_and_the_shadow_must_not_go_quiet(workspace):
    configure(workspace)
    add_conversations(workspace, [[agreed(WRITE)]] * 20)

    assert gate(workspace, 60).reasons[0] == "No conversation has settled yet."
    assert gate(workspace, 1806.5).conversations.settled == 5
    assert gate(workspace, HOUR).verdict == "promote"
    quiet = gate(workspace, 72 * HOUR)
    assert quiet.verdict == "hold"
    assert "last answered 3 days ago" in quiet.reasons[0]


@pytest.mark.parametrize(
    "late", [Turn((WRITE,), None, Answer()), Turn((WRITE,), Answer(), None)], ids=["own", "control"]
)
def test_runs_without_a_conversation_wait_only_for_shadows_and_keep_their_order(workspace, late):
    configure(workspace, control=True)
    prompt = [agreed(WRITE, control=True)]
    add_conversations(workspace, [prompt, prompt, [late], prompt], ids=False)
    counts = gate(workspace, 10).conversations

    assert (counts.settled, counts.waiting) == (2, 2)


def test_runs_outside_the_sample_or_before_the_candidate_are_not_waited_for(workspace):
    configure(workspace, candidate="sample = 0.5", settle_after_s=0)
    taken = [number > 5 and is_sampled(f"chat-0-{number}", 0.5) for number in range(20)]
    add_conversations(
        workspace, [[agreed(WRITE) if agrees else Turn((WRITE,))] for agrees in taken]
    )
    counts = gate(workspace, 30).conversations

    assert (counts.settled, counts.waiting, counts.coverage) == (sum(taken), 0, 1)


def test_a_conversation_that_never_ends_holds_the_rest_only_so_long(workspace):
    configure(workspace, settle_after_s=60, longest_wait_s=200)
    add_conversations(workspace, [[agreed(READ)] * 30, *[[agreed(WRITE)]] * 20])

    assert gate(workspace, 190).conversations.settled == 0
    gate_result = gate(workspace, 300)
    assert (gate_result.verdict, gate_result.conversations.overdue) == ("promote", 1)


def test_steps_that_were_not_mirrored_count_against_coverage_unless_that_was_meant(workspace):
    configure(workspace, "step")
    add_conversations(
        workspace, [[Turn((), Answer(result="left_out")), agreed(WRITE)]] * 20, "step"
    )
    assert gate(workspace).verdict == "promote"

    add_conversations(workspace, [[Turn((), Answer(result="over_budget"))]] * 20, "step", 100)
    gate_result = gate(workspace)
    assert gate_result.verdict == "hold"
    assert gate_result.reasons[0].startswith("Coverage is 50.0%")


def test_a_promotion_owns_up_to_the_steps_that_were_skipped(workspace):
    configure(workspace)
    add_conversations(
        workspace, [*[[agreed(WRITE)]] * 38, *[[agreed(), Turn((WRITE,), SKIPPED)]] * 2]
    )
    gate_result = gate(workspace)

    assert gate_result.verdict == "promote"
    assert says(gate_result, "Coverage is 95.0%")


def test_skipping_just_the_steps_that_write_is_low_coverage(workspace):
    configure(workspace)
    add_conversations(workspace, [[agreed(WRITE)], [*[agreed()] * 20, Turn((WRITE,), SKIPPED)]])

    assert gate(workspace).conversations.coverage == 0.5


@pytest.mark.parametrize(
    ("turn", "broken", "key"),
    [
        (Turn((), Answer((HANDOFF,))), "more_handoffs", "max_handoff_change"),
        (Turn((HANDOFF,), Answer()), "fewer_handoffs", "max_handoff_change"),
        (Turn((), FAILED), "added_failures", "max_added_failures"),
        (Turn((), Answer(rules=("repeated_call",))), "added_trips", "max_added_trips"),
        (Turn((), Answer(cost_usd=1.0)), "cost", "max_cost_ratio"),
        (Turn((), Answer(seconds=100)), "latency", "max_latency_ratio"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_other_limit_rejects_and_can_be_switched_off(workspace, turn, broken, key):
    configure(workspace, promote_below=False, reject_above=False)
    add_conversations(workspace, [[turn]] * 40)
    assert [limit.name for limit in gate(workspace).limits if limit.status == "broken"] == [broken]

    configure(workspace, promote_below=False, reject_above=False, **{key: False})
    assert gate(workspace).verdict == "promote"


def test_one_runaway_bill_stops_a_candidate_that_is_usually_cheap(workspace):
    configure(workspace)
    runaway = Turn((WRITE,), Answer((WRITE,), cost_usd=3.61))
    add_conversations(workspace, [*[[agreed(WRITE)]] * 39, [runaway]])
    gate_result = gate(workspace)

    assert gate_result.verdict == "hold"
    assert limit(gate_result, "cost").total_ratio == pytest.approx(10)


def test_a_blocked_side_effect_is_never_promoted_in_silence(workspace):
    configure(workspace)
    leaky = Turn((WRITE,), Answer((WRITE,), rules=("blocked_connection",)))
    add_conversations(workspace, [*[[agreed(WRITE)]] * 20, [leaky]])
    held = gate(workspace)
    configure(workspace, max_blocked_runs=False)
    allowed = gate(workspace)

    assert (held.verdict, allowed.verdict) == ("hold", "promote")
    assert says(held, "blocked_connection in 1 run")
    assert says(allowed, "blocked_connection in 1 run")


def test_an_edited_candidate_starts_again_and_its_newest_code_is_the_one_judged(workspace):
    configure(workspace)
    prefix = workspace.warehouse.config.agent("support").candidates["v2"].definition
    add_conversations(workspace, [[Turn((WRITE,), Answer())]] * 40, definition=f"{prefix}old")
    assert gate(workspace).verdict == "reject"

    add_conversations(workspace, [[agreed(WRITE)]] * 20, start_s=100, definition=f"{prefix}new")
    assert gate(workspace).verdict == "promote"

    configure(workspace, candidate='revision = "2"')
    edited = gate(workspace)
    assert edited.verdict == "hold"
    assert says(edited, "was edited")


@both_modes
@pytest.mark.parametrize("calls", [(READ,), ()], ids=["reads", "talks"])
def test_an_agent_that_never_writes_gets_a_verdict_with_no_setting(workspace, mode, calls):
    configure(workspace, mode)
    add_conversations(workspace, [[agreed(*calls)]] * 20, mode)
    assert (gate(workspace).verdict, gate(workspace).conversations.evidence) == ("promote", 20)

    configure(workspace, mode, evidence="writes")
    assert gate(workspace).reasons[0] == "None of 20 conversations has a write to compare."


@both_modes
def test_with_no_control_only_a_one_sided_difference_rejects(workspace, mode):
    configure(workspace, mode)
    add_conversations(workspace, [[Turn((WRITE,), Answer((OTHER_WRITE,)))]] * 40, mode)
    even_handed = gate(workspace)
    assert even_handed.verdict == "hold"
    assert says(even_handed, "Add control = ")
    assert even_handed.more_reviews

    add_conversations(workspace, [[Turn((WRITE,), Answer())]] * 260, mode, start_s=100)
    assert gate(workspace).verdict == "reject"


@both_modes
def test_further_draws_are_averaged_and_do_not_change_which_conversations_count(workspace, mode):
    configure(workspace, mode, control=True)
    writes = Answer((WRITE,))
    sometimes = Answer(redraws=(writes, Answer(), Answer()))
    add_conversations(workspace, [[Turn((), sometimes, Answer(redraws=(Answer(),) * 3))]] * 8, mode)
    extra = limit(gate(workspace), "extra_writes")

    # With one draw each, two of these conversations would write, and both would differ.
    assert (extra.conversations, extra.estimate, extra.noise_floor) == (2, pytest.approx(1), 0)


def test_latency_is_set_against_the_controls(workspace):
    configure(workspace, "step", control=True)
    slow = Answer((WRITE,), seconds=60)
    add_conversations(workspace, [[Turn((WRITE,), slow, slow)]] * 30, "step")

    assert (gate(workspace).verdict, limit(gate(workspace), "latency").total_ratio) == (
        "promote",
        1,
    )


def test_a_reference_that_is_no_longer_live_promotes_nobody(workspace):
    configure(workspace)
    add_conversations(workspace, [[agreed(WRITE)]] * 20)
    assert gate(workspace).verdict == "promote"

    spans = []
    for number in range(120):
        about = otlp.agent(version="v3", conversation=f"new-{number}")
        spans.append(
            otlp.span(1, None, 100 + number, 101 + number, about, trace=f"{number + 1:032x}")
        )
    workspace.add_spans(*spans)
    assert gate(workspace).reasons[0] == "v1 is no longer live: the traffic goes to v3."


def test_the_runs_that_it_asks_for_are_enough_and_not_many_more(workspace):
    configure(workspace, promote_below=0.1)
    chat = [agreed(), agreed(WRITE)]
    add_conversations(workspace, [chat] * 10)
    first = gate(workspace)
    assert first.more_runs == pytest.approx(2 * first.more_conversations, abs=1)

    add_conversations(workspace, [chat] * (first.more_conversations - 1), start_s=100)
    assert gate(workspace).verdict == "hold"
    add_conversations(workspace, [chat], start_s=200)
    assert gate(workspace).verdict == "promote"


def test_a_shadow_can_be_judged_by_what_operators_did(workspace):
    configure(workspace, control=True)
    wrong_before = replace(agreed(WRITE, control=True), calls=(OTHER_WRITE,))
    add_conversations(workspace, [[agreed(control=True), wrong_before]] * 4)
    operators = [
        transcript(WRITE, version="human", source="human", case=f"chat-0-{n}") for n in range(3)
    ]
    workspace.add_transcripts(*operators)
    gate_result = gate(workspace, reference="human")

    missed = limit(gate_result, "missed_writes")
    assert (missed.conversations, missed.estimate, gate_result.has_control) == (3, 0, False)
    assert limit(gate(workspace), "missed_writes").noise_floor == 1


@pytest.mark.parametrize(
    ("answer", "reference", "why"),
    [(SKIPPED, None, "Coverage is 0.0%"), (Answer((WRITE,)), "human", "no operator's decision")],
)
def test_where_nothing_was_compared_the_agent_is_not_said_never_to_write(
    workspace, answer, reference, why
):
    configure(workspace)
    add_conversations(workspace, [[Turn((WRITE,), answer)]] * 3)
    gate_result = gate(workspace, reference=reference)

    assert says(gate_result, why)
    assert not says(gate_result, "never writes")


def test_a_fine_limit_is_not_rounded_to_zero(workspace):
    configure(workspace, promote_below=0.0004)
    add_conversations(workspace, [[agreed(WRITE)]])

    missed = limit(gate(workspace), "missed_writes")
    assert wording.figure(missed, missed.promote_below) == "0.04%"


def test_conversations_settle_though_their_senders_clock_is_far_ahead(workspace):
    configure(workspace, "step")
    add_conversations(workspace, [[agreed(WRITE)]] * 3, "step", start_s=100 * 365 * 24 * HOUR)

    gate_result = gate(workspace, after_s=time.time() - START_S + HOUR)

    assert (gate_result.conversations.settled, gate_result.conversations.overdue) == (3, 0)


@pytest.mark.parametrize(("adds_it", "status"), [(True, "met"), (False, "broken")])
def test_a_rare_read_rejects_if_it_is_left_out_and_not_if_it_is_added(workspace, adds_it, status):
    configure(workspace, control=True)
    live, other = ((), (READ,)) if adds_it else ((READ,), ())
    rare = Turn((*live, WRITE), Answer((*other, WRITE)), Answer((*live, WRITE)))
    add_conversations(workspace, ([[rare]] + [[agreed(WRITE, control=True)]] * 7) * 30)

    assert limit(gate(workspace), "extra_reads" if adds_it else "missed_reads").status == status
