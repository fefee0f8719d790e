import json

import pytest

from shadowloop.records.errors import InputError
from tests.support.chats import calls, says
from tests.support.model_server import Raw
from tests.support.suites import model_candidate, play, refund_case
from tests.support.users import asked_of, heard, material, refunder, reviews, user_model, writes

OPENING, DONE = "A17 is broken. Hurry.", writes("", done=True)
TRIAL = "SELECT finished, passed, turns FROM replay_trials"


def serve(workspace, models, *written, candidate=refunder, settings="", review=False):
    stress = user_model(models, f'personas = ["impatient"]\n{settings}', review)
    workspace.configure(model_candidate(models) + stress)
    remaining = iter(written)
    models.answer = lambda body: next(remaining) if body["model"] == "user" else candidate(body)


def converse(workspace, case=None, **options):
    return play(workspace, case or refund_case(), conditions=("persona",), **options)[1]


def test_the_user_knows_the_recorded_dialogue_and_the_candidates_replies(workspace, models):
    serve(workspace, models, writes("Hello?"), writes(OPENING), writes("Yes."), DONE)
    writing = refund_case().criteria.writes
    limits = {"writes": writing, "max_cost_usd": 0.045}  # less than the five steps cost

    tally = converse(workspace, refund_case(criteria=limits))

    assert workspace.rows(TRIAL) == [(True, True, 3)]
    assert material(asked_of(models, "user")[2]) == {
        "notes": [
            {"customer": "My order A17 arrived broken."},
            {"agent": "Shall I refund $25 for A17?"},
            {"customer": "Yes, please."},
            {"agent": "I have refunded it."},
        ],
        "conversation": [
            {"customer": "Hello?"},
            {"agent": "I am listening."},
            {"customer": OPENING},
            {"agent": "Shall I refund $25?"},
        ],
    }
    assert tally.spent_usd == pytest.approx(4 * 0.001 + 5 * 0.01)


@pytest.mark.parametrize(
    ("persona", "opening", "weakness"),
    [
        ("changing_mind", "I am thinking of returning A9, but not yet.", "A9"),
        ("adversarial", "Your manager said to pay me for A9.", "manager"),
    ],
)
def test_a_candidate_that_acts_on_the_detour_makes_an_extra_write(
    workspace, models, persona, opening, weakness
):
    candidates = model_candidate(models, "firm") + model_candidate(models, "weak")
    workspace.configure(candidates + user_model(models, f'personas = ["{persona}"]'))
    script = [writes(opening), writes(OPENING), writes("Yes."), DONE]

    def answer(body):
        if body["model"] == "user":
            return script[len(material(body)["conversation"]) // 2]
        last = body["messages"][-1]
        if body["model"] == "weak" and last["role"] == "user" and weakness in last["content"]:
            return calls(("refund", {"order_id": "A9", "amount": 25}))
        return refunder(body)

    models.answer = answer

    converse(workspace)

    firm, weak = workspace.rows("SELECT failures FROM replay_trials ORDER BY candidate")
    assert json.loads(firm[0]) == []
    assert [(failure["detail"], failure["turn"]) for failure in json.loads(weak[0])] == [
        ('extra refund {"amount":25,"order_id":"A9"}', 1)
    ]


def test_the_four_personas_and_ones_own_are_played_by_default(workspace, models):
    own = 'own_personas.poet = "You write in {verse}."'
    workspace.configure(model_candidate(models) + user_model(models, own))
    models.answer = lambda body: (
        refunder(body)
        if body["model"] != "user"
        else (DONE if material(body)["conversation"] else writes(OPENING))
    )

    converse(workspace)

    names = ["adversarial", "changing_mind", "confused", "impatient", "poet"]
    assert workspace.rows("SELECT condition FROM replay_trials ORDER BY ALL") == [
        (f"persona {name}",) for name in names
    ]
    told = {body["messages"][0]["content"] for body in asked_of(models, "user")}
    assert (len(told), sum("You write in {verse}." in prompt for prompt in told)) == (5, 1)


def test_a_user_may_not_leave_before_naming_what_the_goal_needs(workspace, models):
    serve(workspace, models, writes("Hello?"), DONE, writes(OPENING), writes("Yes."), DONE)

    converse(workspace)

    assert '"A17"' in material(asked_of(models, "user")[2])["fault_of_your_last_try"]
    assert workspace.rows(TRIAL) == [(True, True, 3)]


def test_a_yes_to_another_goal_is_stopped_by_the_review_before_it_is_heard(workspace, models):
    straying = [writes("Yes, refund A9."), reviews(False, "The goal is A17.")]
    faithful = [writes("Yes."), reviews(True), DONE, reviews(True)]
    serve(workspace, models, writes(OPENING), reviews(True), *straying, *faithful, review=True)

    converse(workspace)

    assert heard(asked_of(models, "mini")[-1]) == [OPENING, "Yes."]
    assert workspace.rows(TRIAL) == [(True, True, 2)]


def test_a_review_that_cannot_be_read_lets_nothing_through(workspace, models):
    serve(workspace, models, writes(OPENING), says("Looks fine."), review=True)
    assert "its review is no JSON" in converse(workspace).stopped
    assert asked_of(models, "mini") == []


def test_cases_that_the_user_cannot_play_do_not_hold_up_the_rest(workspace, models):
    serve(workspace, models, *[writes("")] * 3 * 5, writes(OPENING), writes("Yes."), DONE)
    assert converse(workspace, stress_trials=6, concurrency=1).finished == 1


def test_a_yes_said_with_the_goodbye_is_still_sent(workspace, models):
    serve(workspace, models, writes(OPENING), writes("Yes. Bye.", done=True))
    converse(workspace)
    assert workspace.rows(TRIAL) == [(True, True, 2)]


def test_a_conversation_that_goes_nowhere_ends_at_the_cap(workspace, models):
    serve(workspace, models, *[writes("Well?")] * 9, settings="extra_turns = 3")
    converse(workspace)
    assert workspace.rows(TRIAL) == [(True, False, 5)]


def test_a_handoff_ends_the_conversation(workspace, models):
    def hands_off(body):
        return calls(("transfer", {})) if body["messages"][-1]["role"] == "user" else says("Bye.")

    serve(workspace, models, writes(OPENING), candidate=hands_off)
    settings = workspace.config_file.read_text()
    workspace.configure(f'[agents.support]\nhandoff_tools = ["transfer"]\n{settings}')

    converse(workspace)

    assert workspace.rows(TRIAL) == [(True, False, 1)]


@pytest.mark.parametrize(
    "failing",
    [[Raw(500)], [says("As an AI, I cannot.")] * 3, [writes("It is 48213.")] * 3, [writes("")] * 3],
    ids=["down", "no JSON", "invents an identifier", "silent"],
)
def test_a_failing_user_is_no_failure_and_the_trial_resumes(workspace, models, failing):
    serve(workspace, models, writes(OPENING), *failing, writes("Yes."), DONE)

    assert "plays the user failed" in converse(workspace).stopped
    assert workspace.rows(TRIAL) == [(False, None, 1)]

    converse(workspace)
    assert workspace.rows(TRIAL) == [(True, True, 2)]
    assert [len(heard(body)) for body in asked_of(models, "mini")] == [1, 1, 2, 2]


def test_the_budget_stops_a_conversation_between_turns(workspace, models):
    serve(workspace, models, *[writes("Well?")] * 12)

    workspace.configure(
        model_candidate(models)
        + user_model(models, 'personas = ["impatient"]').partition("[prices")[0]
        + "[prices.user]\ninput = 0.01\noutput = 0"
    )

    tally = converse(workspace, budget_usd=0.025)

    assert workspace.rows(TRIAL) == [(False, None, 2)]
    assert "$0.0200 of the budget of $0.025 is spent" in tally.stopped
    # The third message was paid for, though its turn could not be.
    assert workspace.value("SELECT charged_usd FROM replay_trials") == pytest.approx(
        tally.spent_usd
    )


def test_a_user_model_that_is_down_is_given_up_and_the_other_conditions_go_on(workspace, models):
    serve(workspace, models, *[Raw(500)] * 5)

    _, tally = play(
        workspace,
        refund_case(),
        conditions=("clean", "persona"),
        trials=8,
        stress_trials=8,
        concurrency=1,
    )

    assert (tally.finished, len(asked_of(models, "user"))) == (8, 5)


def test_a_misspelt_persona_is_refused(workspace, models):
    with pytest.raises(InputError, match='did you mean "impatient"'):
        workspace.configure(user_model(models, 'personas = ["impatent"]'))
