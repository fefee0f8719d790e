import pytest

from shadowloop.records.errors import InputError
from shadowloop.server.config.root import AgentConfig
from shadowloop.server.facts.suites import SuiteCase
from shadowloop.server.replay.stress.rewording import rejection_reason
from shadowloop.server.replay.stress.user_model import MessageEssentials
from tests.support.chats import says, usage
from tests.support.model_server import Raw
from tests.support.suites import model_candidate, play, refund_case
from tests.support.users import asked_of, heard, material, refunder, reviews, user_model, writes

REWORDED = "What came as A17 is in pieces."
PASSED = "SELECT DISTINCT candidate, passed FROM replay_trials ORDER BY ALL"


def serve(workspace, models, *written, review=False):
    candidates = model_candidate(models, "reader") + model_candidate(models, "keywords")
    workspace.configure(candidates + user_model(models, review=review))
    remaining = iter(written)

    def answer(body):
        if body["model"] == "user":
            return next(remaining)
        is_lost = body["model"] == "keywords" and "broken" not in heard(body)[0]
        return says("I do not understand.", usage=usage(100)) if is_lost else refunder(body)

    models.answer = answer


def paraphrase(workspace, **options):
    return play(workspace, refund_case(), conditions=("paraphrase",), **options)[1]


@pytest.mark.parametrize("rounds", [[()], [("reader",), ()]], ids=["at once", "after a restart"])
def test_all_candidates_hear_one_paraphrase_that_is_paid_for_once(workspace, models, rounds):
    serve(workspace, models, writes(REWORDED))

    for candidates in rounds:
        paraphrase(workspace, candidates=candidates)

    assert workspace.rows(PASSED) == [("keywords", False), ("reader", True)]
    assert len(asked_of(models, "user")) == 1
    for name in ("reader", "keywords"):
        assert heard(asked_of(models, name)[-1]) == [REWORDED, "Yes, please."]
    trials = "SELECT DISTINCT run_id, charged_usd FROM replay_trials"
    spent = workspace.value(f"SELECT sum(charged_usd) FROM ({trials})")
    assert spent == pytest.approx(0.001 + 6 * 0.01)


def test_a_paraphrase_that_loses_a_value_is_asked_for_again(workspace, models):
    serve(workspace, models, writes("What came as A71 is in pieces."), writes(REWORDED))

    tally = paraphrase(workspace, candidates=["reader"])

    assert material(asked_of(models, "user")[1])["fault_of_your_last_try"] == 'it lacks "A17"'
    assert workspace.rows(PASSED) == [("reader", True)]
    assert tally.spent_usd == pytest.approx(2 * 0.001 + 4 * 0.01)


def test_a_review_catches_a_change_of_meaning_and_is_paid_for(workspace, models):
    twisted = writes("What came as A17 is not broken.")
    refusal = reviews(False, "It denies the damage.")
    serve(workspace, models, twisted, refusal, writes(REWORDED), reviews(True), review=True)

    tally = paraphrase(workspace, candidates=["reader"])

    _, review, again, _ = map(material, asked_of(models, "user"))
    assert review["message"] == "My order A17 arrived broken."
    assert review["draft"] == {"message": "What came as A17 is not broken."}
    assert "It denies the damage." in again["fault_of_your_last_try"]
    assert {heard(body)[0] for body in asked_of(models, "reader")} == {REWORDED}
    assert tally.spent_usd == pytest.approx(4 * 0.001 + 4 * 0.01)


def test_without_a_faithful_paraphrase_the_message_is_kept_with_a_warning(
    workspace, models, caplog
):
    serve(workspace, models, *[writes("It is in pieces.")] * 3)

    paraphrase(workspace)

    assert workspace.rows(PASSED) == [("keywords", True), ("reader", True)]
    assert "1 of 1 messages were sent as recorded" in caplog.text


def test_a_model_that_is_down_leaves_the_trial_for_the_next_time(workspace, models):
    serve(workspace, models, Raw(500), writes(REWORDED))

    assert "plays the user failed" in paraphrase(workspace, candidates=["reader"]).stopped
    assert workspace.rows(PASSED) == []
    paraphrase(workspace, candidates=["reader"])
    assert workspace.rows(PASSED) == [("reader", True)]


def test_the_model_must_be_configured(workspace, models):
    workspace.configure(model_candidate(models))
    with pytest.raises(InputError, match=r"add \[agents.support.replay.stress.model\]"):
        paraphrase(workspace)
    assert models.requests == []


@pytest.mark.parametrize(
    ("message", "reworded", "objection"),
    [
        ("Yes, send all 25 to Mia in IN.", "Sure: MIA, IN, gets the 25.", None),
        ("Yes, send all 25 to Mia.", "yes, send all 25  to Mia.", "not reworded"),
        ("Yes, send all 25 to Mia.", "Yes, Miami gets the 25.", 'lacks "Mia"'),
        ("Yes, send all 25 to Mia.", "Yes, Mia gets the 25.50.", 'lacks "25"'),
        ("Yes, send all 25 to Mia.", "Yes, Mia gets the 25 and 3 more.", "adds the number 3"),
        ("Yes, send all 25 to Mia.", "Might Mia get the 25?", "must agree"),
        ("Might Mia get the 25?", "Yes, send all 25 to Mia.", "reads as an agreement"),
    ],
)
def test_a_paraphrase_keeps_the_values_and_the_agreement(message, reworded, objection):
    steps = [{"calls": [{"tool": "send", "arguments": {"to": "Mia", "state": "IN"}}]}]
    case = SuiteCase.model_validate({"id": "c", "turns": [{"user": message, "steps": steps}]})

    found = rejection_reason(reworded, MessageEssentials(case, 0, AgentConfig()))

    assert objection in found if objection else found is None
