import random

import pytest

from shadowloop.analytics.comparing.pairing import PairKey
from shadowloop.analytics.comparing.reviewing import review_fact
from shadowloop.records.errors import InputError
from shadowloop.records.reviews import Review
from tests.analytics.gate.test_shadows import FAILED, both_modes, configure, gate, limit, says
from tests.support.chats import transcript
from tests.support.shadowed import PRIVATE, WRITE, Answer, Turn, add_conversations

SAME, MISSES = Answer((WRITE,)), Answer()


def divergences(workspace, side="v2"):
    """Each with the number of its conversation."""
    return workspace.dicts(
        "SELECT split_part(pair.case_id, '-', -1)::INT AS number, reference_run_id, "
        "candidate_run_id, step, md5(missed || extra) AS difference, trace_id "
        "FROM comparisons AS pair JOIN runs ON run_id = candidate_run_id "
        f"WHERE diverged AND candidate = '{side}' ORDER BY number, turn"
    )


def review(workspace, pairs, verdict, at=1):
    """`verdict` may be a function of the pair."""
    verdict_on = verdict if callable(verdict) else lambda _: verdict
    given = {"note": PRIVATE, "is_blind": True, "reviewed_ns": at}
    workspace.commit(
        [
            Review(**pair, **given, verdict=verdict_on(pair)).as_fact(pair["trace_id"], None)
            for pair in pairs
        ]
    )


@both_modes
def test_excused_divergences_lift_a_rejection_and_then_promote(workspace, mode):
    configure(workspace, mode)
    add_conversations(workspace, [[Turn((WRITE,), MISSES)]] * 30, mode)
    pairs = divergences(workspace)
    review(workspace, pairs[:5], "candidate")
    assert gate(workspace).verdict == "reject"

    review(workspace, pairs[5:], "both_fine")
    ruling = gate(workspace)
    assert ruling.verdict == "promote"
    assert says(ruling, "30 reviews (30 blind): 30 of the candidate's 30 divergences, with 30 ex")
    assert says(ruling, "missed writes as reviewed: 0.0%, which changes it from broken to met")

    review(workspace, pairs[:15], "both_wrong", at=2)
    review(workspace, pairs[15:], "reference", at=0)
    assert limit(gate(workspace), "missed_writes").as_reviewed.at_worst == 0.5


def test_excusing_the_candidate_while_the_control_goes_unreviewed_promotes_nobody(workspace):
    """Counted as they come, these reviews would leave half missed against a floor of a half."""
    configure(workspace, control=True)
    add_conversations(workspace, [[Turn((WRITE,), MISSES, each)] for each in [MISSES, SAME] * 50])
    review(workspace, divergences(workspace)[::2], "both_fine")
    ruling = gate(workspace)

    missed = limit(ruling, "missed_writes").as_reviewed
    assert (missed.at_best, missed.at_worst) == (-0.5, 0.5)
    assert ruling.verdict != "promote"


def test_a_candidate_that_is_wrong_where_the_control_is_only_different_is_rejected(workspace):
    configure(workspace, control=True)
    chats = [[Turn((WRITE,), each, each)] for each in [MISSES, MISSES, MISSES, SAME] * 15]
    add_conversations(workspace, chats)
    review(workspace, divergences(workspace), "reference")
    assert gate(workspace).verdict == "promote"

    review(workspace, divergences(workspace, "v1"), "both_fine")
    ruling = gate(workspace)
    assert ruling.verdict == "reject"
    assert "but 75.0% as reviewed; shown to be at least" in ruling.reasons[0]


def test_no_choice_of_reviews_gives_a_better_bound_than_reviewing_everything(workspace):
    chance = random.Random(0)
    acts = [[chance.choice([SAME, MISSES, MISSES, FAILED]) for _ in "ab"] for _ in range(80)]
    is_fine = [{side: chance.random() < 0.5 for side in ("v2", "v1")} for _ in acts]
    configure(workspace, "step", control=True)
    add_conversations(workspace, [[Turn((WRITE,), *both)] for both in acts], "step")

    bounds = []
    # What helps the candidate comes first, as it would from a reviewer who wants it promoted.
    for side, fine in (("v2", True), ("v1", False), ("v2", False), ("v1", True)):
        pairs = divergences(workspace, side)
        chosen = [pair for pair in pairs if is_fine[pair["number"]][side] == fine]
        review(workspace, chosen, "both_fine" if fine else "reference")
        bounds.append(limit(gate(workspace), "missed_writes").as_reviewed)

    wrong = sum(
        (ours is FAILED or (ours is MISSES and not fine["v2"]))
        - (theirs is MISSES and not fine["v1"])
        for (ours, theirs), fine in zip(acts, is_fine, strict=True)
    )
    assert bounds[-1].at_worst == pytest.approx(wrong / 80)
    assert bounds[0].high > bounds[1].high == bounds[2].high == bounds[3].high
    assert bounds[0].low == bounds[1].low < bounds[2].low < bounds[3].low


def test_a_conversation_is_excused_only_if_all_its_divergences_are(workspace):
    configure(workspace)
    add_conversations(workspace, [[Turn((WRITE,), MISSES)] * 2])
    review(workspace, divergences(workspace)[:1], "candidate")

    missed = limit(gate(workspace), "missed_writes").as_reviewed
    assert (missed.at_best, missed.at_worst) == (0, 1)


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
    ours = transcript(("refund", {"to": "a", "n": 1}), case=1, version="v2")
    workspace.add_transcripts(transcript(("refund", {"to": "b", "n": 2}), case=1), ours)
    [key] = workspace.rows("SELECT reference_run_id, candidate_run_id FROM comparisons")
    note = "card 4111 1111 1111 1111"
    fact = review_fact(workspace.derived, PairKey(*key), "candidate", note, is_blind=False)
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
        review_fact(workspace.derived, PairKey(*key), "candidate", None, is_blind=False)
