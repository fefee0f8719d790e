import time

import pytest

from shadowloop.records.errors import InputError
from shadowloop.server.analytics.comparing.pairing import PairKey
from shadowloop.server.analytics.comparing.side_by_side import named_pair, review_facts
from shadowloop.server.facts.reviews import Review
from shadowloop.server.gate.query import assess, read_gate
from shadowloop.server.gate.results import GateTarget
from shadowloop.server.gate.rollout.pairs import ReviewQueue
from tests.server.gate.test_shadows import FAILED, both_modes, configure, gate, limit, says
from tests.server.gate.test_unknowns import judge_all
from tests.support import chats, otlp
from tests.support.chats import transcript
from tests.support.shadowed import (
    OTHER_WRITE,
    PRIVATE,
    START_S,
    WRITE,
    Answer,
    Turn,
    add_conversations,
    agreed,
)

SAME, MISSES = Answer((WRITE,)), Answer()
REWORDS = Turn((), Answer(text="That has been taken care of."))


def queue_of(workspace):
    return assess(workspace.warehouse, GateTarget(agent="support", candidate="v2"))[1]


def divergences(workspace):
    """The candidate's pairs in the queue's order, each with the number of its conversation."""
    assessment = queue_of(workspace)
    pairs = workspace.dicts(
        "SELECT split_part(pair.case_id, '-', -1)::INT AS number, reference_run_id, "
        "candidate_run_id, step, md5(missed || extra) AS difference, trace_id "
        "FROM comparisons AS pair JOIN runs ON run_id = candidate_run_id"
    )
    by_run = {pair["candidate_run_id"]: pair for pair in pairs}
    run_ids = assessment.evidence.conversations.table["candidate_run_ids"].to_pylist()
    return [by_run[run_id] for row in assessment.review_queue[0] for run_id in run_ids[row]]


def review(workspace, pairs, verdict, at=0, reviewed_s=None):
    reviewed_ns = int(reviewed_s * 1e9) if reviewed_s else time.time_ns() + at * 10**12
    given = {"note": PRIVATE, "is_blind": True, "reviewed_ns": reviewed_ns}
    workspace.commit(
        [Review(**pair, **given, verdict=verdict).as_fact(pair["trace_id"], None) for pair in pairs]
    )


@both_modes
def test_excused_differences_lift_a_rejection_and_then_promote(workspace, mode):
    configure(workspace, mode, control=True)
    add_conversations(workspace, [[Turn((WRITE,), MISSES, SAME)]] * 30, mode)
    rejected, pairs = gate(workspace), divergences(workspace)
    assert rejected.verdict == "reject"
    assert says(rejected, "It is not shown to be worse")

    review(workspace, pairs[: rejected.more_reviews - 1], "both_fine")
    assert (gate(workspace).verdict, gate(workspace).more_reviews) == ("hold", 1)

    review(workspace, pairs[: rejected.more_reviews], "both_fine")
    assert gate(workspace).verdict == "promote"
    assert limit(gate(workspace), "missed_writes").as_reviewed.status_before == "broken"

    review(workspace, pairs[:15], "both_wrong", at=2)
    review(workspace, pairs[15:], "both_fine", at=2)
    review(workspace, pairs, "reference", at=1)
    as_reviewed = limit(gate(workspace), "missed_writes").as_reviewed
    assert (as_reviewed.at_best, as_reviewed.at_worst) == (0, 0.5)


def test_a_candidate_that_differs_no_more_than_the_control_but_is_worse_is_rejected(workspace):
    configure(workspace, control=True)
    every = [
        [Turn((WRITE,), answer, answer)] for answer in [*[Answer((OTHER_WRITE,))] * 3, SAME] * 25
    ]
    add_conversations(workspace, every)
    assert gate(workspace).verdict == "promote"

    review(workspace, divergences(workspace), "reference")
    result = gate(workspace)
    assert result.verdict == "reject"
    assert result.reasons[0].endswith("People found v2 worse in 75 of 75 reviews.")
    assert not says(result, "not shown to be worse")


def test_reviewing_only_the_harmless_differences_promotes_nobody(workspace):
    configure(workspace, "step")
    add_conversations(workspace, [[REWORDS]] * 100, "step")
    pairs = divergences(workspace)
    review(workspace, [pair for pair in pairs if pair["number"] % 2], "both_fine")
    assert gate(workspace).verdict == "hold"

    review(workspace, pairs[:20], "both_fine")
    assert gate(workspace).verdict == "promote"


def test_choosing_what_to_review_before_conversations_settle_gains_nothing(workspace):
    configure(workspace, "step")
    add_conversations(workspace, [[REWORDS]] * 100, "step")
    chosen = [pair for pair in divergences(workspace) if pair["number"] % 2]
    review(workspace, chosen, "both_fine", reviewed_s=START_S + 200)

    assert gate(workspace).verdict == "hold"


def test_a_segment_that_reviews_find_worse_blocks_among_many_labels_and_is_named(workspace):
    def trial(case, version, reply):
        labels = {"country": f"c{case % 20}", "tier": "enterprise" if case < 6 else "standard"}
        run = transcript(case=case, version=version, labels=labels)
        return run | {"messages": [run["messages"][0], chats.says(reply)]}

    configure(workspace)
    replies = {"v1": "That has been done.", "v2": "It is taken care of."}
    workspace.add_transcripts(*(trial(n, *side) for side in replies.items() for n in range(60)))
    pairs = divergences(workspace)
    review(workspace, [pair for pair in pairs if pair["number"] >= 6], "both_fine")
    review(workspace, [pair for pair in pairs if pair["number"] < 6], "reference")
    result = read_gate(workspace.warehouse, "support", "v2")

    assert result.verdict == "hold"
    assert result.reasons[0].startswith("Where tier = enterprise")
    assert result.reasons[0].endswith("worse in 6 of 6 reviews.")


def test_a_review_of_a_trial_does_not_stand_for_a_later_turn(workspace):
    def turn(version, number, reply):
        trace = f"{version[1]}{number:031x}"
        about = {**otlp.agent(version=version, conversation=version), "shadowloop.case": "1"}
        asked = otlp.chat([otlp.text("user", f"Hello {number}")], otlp.text("assistant", reply))
        at = 10 * number
        return otlp.span(1, None, at, at + 2, about, trace=trace), otlp.span(
            2, 1, at, at + 1, asked, trace=trace
        )

    configure(workspace)
    workspace.add_spans(
        *turn("v1", 0, "That has been done."), *turn("v2", 0, "It is taken care of.")
    )
    review(workspace, divergences(workspace), "both_fine")
    assert gate(workspace).reviews.reviewed == 1

    workspace.add_spans(*turn("v1", 1, "It was $20."), *turn("v2", 1, "It was $2,000."))
    assert (gate(workspace).reviews.reviewed, len(divergences(workspace))) == (0, 1)


def test_a_judge_that_always_prefers_the_reference_is_corrected_in_full_beside_draws(workspace):
    configure(workspace, "step", control=True)
    seldom_writes = Answer((WRITE,), redraws=(MISSES,) * 4)
    add_conversations(workspace, [[Turn((), seldom_writes, MISSES)]] * 120, "step")
    judge_all(workspace, "reference")
    pairs = divergences(workspace)
    review(workspace, pairs[:60:2], "reference")
    review(workspace, pairs[1:60:2], "both_fine")
    result = gate(workspace)

    as_reviewed = limit(result, "extra_writes").as_reviewed
    assert as_reviewed.low < as_reviewed.at_worst == 0.5 < as_reviewed.high
    assert says(result, "The judge agreed with 30 of 60 reviews.")


def test_a_conversation_that_is_skipped_counts_as_worse_and_is_named(workspace):
    configure(workspace, "step", promote_below=0.05)
    add_conversations(workspace, [[REWORDS]] * 30, "step")
    pairs = divergences(workspace)
    review(workspace, pairs[:5] + pairs[6:20], "both_fine")
    result = gate(workspace)

    assert limit(result, "differing_replies").as_reviewed.at_worst == pytest.approx(1 / 20)
    assert says(result, "counted as worse: 1 conversation")


def test_conversations_that_arrive_later_do_not_undo_earlier_reviews(workspace):
    configure(workspace, "step")
    add_conversations(workspace, [[REWORDS]] * 30, "step")
    review(workspace, divergences(workspace)[:20], "both_fine", reviewed_s=START_S + 3000)
    add_conversations(workspace, [[REWORDS]] * 60, "step", start_s=4000)
    result = gate(workspace, after_s=8000)

    assert (result.verdict, result.conversations.settled) == ("promote", 90)


def test_the_queue_begins_with_a_new_write_and_then_the_limit_that_rejects(workspace):
    configure(workspace, "step", control=True)
    reworded = Turn((), REWORDS.candidate, Answer())
    closes = Turn((), Answer((("close_account", {}),)), Answer())
    every = [*[[reworded]] * 10, *[[Turn((WRITE,), MISSES, SAME)]] * 30, [closes]]
    add_conversations(workspace, [*every, [agreed(WRITE, control=True)]], "step")
    numbers = [pair["number"] for pair in divergences(workspace)]

    assert numbers[0] == 40
    assert sorted(numbers[1:31]) == list(range(10, 40)) != numbers[1:31]
    assert sorted(numbers[31:]) == list(range(10))

    queue, tickets = ReviewQueue(queue_of(workspace)), [""]
    for _ in range(42):
        tickets.append(queue.next(after=tickets[-1]).ticket)
    assert (len(set(tickets[1:])), tickets[-1]) == (41, tickets[1])


def test_a_conversation_is_reviewed_only_once_all_its_differences_are(workspace):
    configure(workspace)
    add_conversations(workspace, [[Turn((WRITE,), MISSES)] * 2])
    pairs = divergences(workspace)
    review(workspace, pairs[:1], "candidate")
    assert gate(workspace).reviews.reviewed == 0

    review(workspace, pairs[1:], "reference")
    assert (gate(workspace).reviews.reviewed, gate(workspace).reviews.excused) == (1, 0)


def test_an_edited_candidate_starts_without_reviews(workspace):
    configure(workspace, "step")
    add_conversations(workspace, [[Turn((WRITE,), MISSES)]], "step")
    review(workspace, divergences(workspace), "candidate")
    assert gate(workspace).reviews.reviewed == 1

    configure(workspace, "step", candidate="parameters = { temperature = 0 }")
    add_conversations(workspace, [[Turn((WRITE,), MISSES)]], "step")
    reviews = gate(workspace).reviews
    assert (reviews.reviewed, reviews.reviewable) == (0, 1)


def test_a_review_of_trials_is_masked_outlives_a_rebuild_and_lapses_with_its_difference(workspace):
    candidate_side = transcript(("refund", {"to": "a", "n": 1}), case=1, version="v2")
    workspace.add_transcripts(transcript(("refund", {"to": "b", "n": 2}), case=1), candidate_side)
    [key] = workspace.rows("SELECT reference_run_id, candidate_run_id FROM comparisons")
    note = "card 4111 1111 1111 1111"
    pair = named_pair(workspace.warehouse, PairKey(*key))
    [fact] = review_facts(workspace.warehouse, [pair], "candidate", note, is_blind=False)
    workspace.commit([fact])
    query = "SELECT candidate, verdict, note, is_blind, has_lapsed FROM reviews"
    assert fact.trace_id == key[1]

    workspace.configure('[agents.support]\nread_tools = ["get_*"]')
    assert workspace.rows(query) == [("v2", "candidate", "card [masked:card]", False, False)]
    assert gate(workspace).reviews.excused == 1

    workspace.configure('[agents.support]\nignore_arguments = ["*.n"]')
    assert workspace.value("SELECT has_lapsed FROM reviews")
    assert gate(workspace).reviews.excused == 0


def test_no_answer_cannot_be_excused(workspace):
    configure(workspace)
    add_conversations(workspace, [[Turn((WRITE,), FAILED)]])
    [key] = workspace.rows("SELECT reference_run_id, candidate_run_id FROM comparisons")

    with pytest.raises(InputError, match="the candidate gave no answer"):
        named_pair(workspace.warehouse, PairKey(*key))
