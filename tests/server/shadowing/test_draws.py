import itertools
import random

import pytest

from shadowloop.server.shadowing.backfill import backfill
from shadowloop.server.shadowing.mirror import DrawPolicy
from tests.support.chats import calls, says, transcript, usage

REFUND = ("refund", {"amount": 5})


def calls_made(policy, answer, steps=1000):
    """Return the draws of each step, where the reference always answers 0."""
    made = []
    for step in range(steps):
        drawn = [answer(step) for _ in range(policy.draws("wrote"))]
        agree = len(set(drawn)) == 1 if len(drawn) > 1 else None
        policy.observe("wrote", differs=drawn[0] != 0, draws_agree=agree)
        made.append(len(drawn))
    return made


def test_a_model_that_seldom_differs_is_drawn_once():
    assert set(calls_made(DrawPolicy(3), lambda step: step % 100 == 99)) == {1}


def test_a_noisy_model_is_drawn_again_on_that_kind_of_step_alone():
    policy, chance = DrawPolicy(3), random.Random(1)
    made = calls_made(policy, lambda step: chance.random() < 0.2)
    assert (made[:2], set(made[50:]), policy.draws("read")) == ([1, 1], {3}, 1)


def test_a_model_that_always_makes_the_same_mistake_goes_back_to_one_draw():
    assert calls_made(DrawPolicy(3), lambda step: 1, steps=8) == [1, 1, 3, 3, 3, 3, 1, 1]


@pytest.mark.parametrize(
    ("agent", "settings", "served", "asked"),
    [
        ("", "", "gpt-4o", 2 + 4 * 5),
        ("", "draws = 2", "gpt-4o", 2 + 4 * 2),
        ("", "draws = 1", "gpt-4o", 6),
        ("control = false", "", "gpt-4o", 6),
        ("", "", "another", 6),
    ],
)
def test_writes_are_drawn_again_where_there_is_a_control(
    workspace, models, agent, settings, served, asked
):
    workspace.add_transcripts(*(transcript(REFUND, case=n, model="gpt-4o") for n in range(6)))
    workspace.configure(
        f"[prices.m]\ninput = 1\noutput = 0\n[agents.support]\njudge = false\n{agent}\n"
        f'[agents.support.candidates.mini]\nmodel = "m"\nbase_url = "{models.url}"\n'
        f"concurrency = 1\nbudget_usd_per_day = 1000\n{settings}"
    )
    amounts = itertools.count(6)
    models.named = lambda model: served if model == "gpt-4o" else model

    def answer(body):
        refund = ("refund", {"amount": next(amounts)}) if body["model"] == "m" else REFUND
        return (says("done") if len(body["messages"]) > 1 else calls(refund)) | {
            "usage": usage(10**6, 0)
        }

    models.answer = answer
    tally = backfill(workspace.warehouse, "support", "mini")

    lengths = [len(body["messages"]) for body in models.requests if body["model"] == "m"]
    assert (lengths.count(1), lengths.count(3)) == (asked, 6)
    own = [outcome for outcome in workspace.outcomes() if outcome.candidate == "mini"]
    assert (len(own), sum(len(outcome.redraws) for outcome in own)) == (12, asked - 6)
    assert ({outcome.cost_usd for outcome in own}, tally.charged_usd) == ({1}, asked + 6)
