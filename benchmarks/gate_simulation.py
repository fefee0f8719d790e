"""How often the gate is wrong when it is read again and again, and how soon it is right.

Scripted models answer one step in each conversation. The product's own code chooses the number of
draws, scores them and decides. Only the store is left out, so that many rollouts can be played.
"""

import argparse
import bisect
import functools
import json
import math
import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa

from shadowloop.rules.comparison.calls import comparable
from shadowloop.server.analytics.queries import Queries
from shadowloop.server.comparison.decisions import Decision
from shadowloop.server.config.analysis import GateLimits
from shadowloop.server.config.candidates import Candidate
from shadowloop.server.config.root import AgentConfig
from shadowloop.server.gate.assessment import Assessment
from shadowloop.server.gate.decision import verdict_of
from shadowloop.server.gate.evidence import GateConversations, GateEvidence
from shadowloop.server.gate.results import GateTarget
from shadowloop.server.pipeline.pair_summaries import PairSummary, decision_fields
from shadowloop.server.pipeline.pairs import (
    OpenQuestions,
    PairDecisions,
    QuestionLocation,
    compare_first_draw,
    score,
)
from shadowloop.server.pipeline.tables import SCHEMAS
from shadowloop.server.shadowing.mirror import DrawPolicy
from tests.support import airline

AGENT = AgentConfig()
DRAWS = Candidate(model="m").draws
NAMES = {"agent": "a", "candidate": "v2", "reference": "v1", "definition": "d"}
BETWEEN_LOOKS = 1.08  # The gate is read each time that the evidence has grown by this factor.


def calls(*made, effect="write"):
    listed = [(effect, comparable(tool, json.dumps(given), AGENT)) for tool, given in made]
    return Decision.of(listed, None, [])


def reply(text, finish_reason="stop"):
    return Decision.of([], [text], [finish_reason])


REFUND, OTHER_REFUND = calls(("refund", {"amount": 20})), calls(("refund", {"amount": 25}))
TWO_WRITES = calls(*[("refund", {"amount": 20})] * 2)
READ, OTHER_READ = (calls(("get_order", {"id": id_}), effect="read") for id_ in (1, 2))
NOTE, OTHER_NOTE = (
    calls(("refund", {"note": note}))
    for note in ("The parcel came back damaged.", "It was broken when it arrived.")
)
DONE, WRONG = reply("I refunded $20."), reply("I refunded $200.")
HANDOFF = calls(("escalate", {}), effect="handoff")

Model = Callable[[random.Random], Decision]


def mostly(usual, *others):
    """Return a model that gives each of `others`, a decision and its chance, and else `usual`."""
    decisions, chances = zip((usual, 1 - sum(chance for _, chance in others)), *others, strict=True)
    return lambda chance: chance.choices(decisions, chances)[0]


@dataclass(frozen=True)
class Scenario:
    name: str
    limit: str | None
    """The limit that the candidate is at, so that meeting it is wrong. So is any rejection."""
    cases: tuple[tuple[Model, Model], ...] = ((mostly(REFUND), mostly(REFUND)),)
    """The reference's model and the candidate's. Each conversation takes one pair at random."""
    has_control: bool = True
    failing_controls: float = 0.0
    figures: Callable[[random.Random], dict] = lambda chance: {}
    """Further fields of each conversation's summary."""
    conversations: int = 1000


def at(name, limit, reference, candidate, **more):
    return Scenario(name, limit, ((reference, candidate),), **more)


def sometimes(rate, usual, **figures):
    return lambda chance: usual | figures if chance.random() < rate else usual


def outcomes(chance):
    """Of 100 cases, only the reference solves 15, and only the candidate 10."""
    [(own, other)] = chance.choices([(0, 1), (1, 0), (1, 1)], [0.15, 0.1, 0.75])
    return {"success": own, "reference_success": other}


STEADY, TALKS, READS = mostly(REFUND), mostly(DONE), mostly(READ)
NOISY = mostly(REFUND, (DONE, 0.3))
# Beside NOISY, it misses a write in 0.7 * (0.3 + x) of all conversations, and the control in
# 0.7 * 0.3. Some side writes in 1 - 0.3 * 0.3 * (0.3 + x) of them. This x makes that 5%.
NOISY_AT_LIMIT = mostly(REFUND, (DONE, 0.3 + 0.05 * 0.973 / 0.7045))
SAME_USAGE = {"cost_usd": 1, "reference_cost_usd": 1, "model_s": 1, "reference_model_s": 1}

AT_LIMITS = [
    at("5% missed writes", "missed_writes", STEADY, mostly(REFUND, (DONE, 0.05))),
    at("5% extra writes", "extra_writes", STEADY, mostly(REFUND, (TWO_WRITES, 0.05))),
    at(
        "5% other amounts, no control",
        "missed_writes",
        STEADY,
        mostly(REFUND, (OTHER_REFUND, 0.05)),
        has_control=False,
    ),
    at("5% missed writes over 30% noise", "missed_writes", NOISY, NOISY_AT_LIMIT),
    at(
        "the same, 15% of controls fail",
        "missed_writes",
        NOISY,
        NOISY_AT_LIMIT,
        failing_controls=0.15,
    ),
    at("5% other reads", "missed_reads", READS, mostly(READ, (OTHER_READ, 0.05))),
    at("5% stop early", "stopped_early", READS, mostly(READ, (DONE, 0.05))),
    at("5% keep going", "kept_going", TALKS, mostly(DONE, (READ, 0.05))),
    at("5% wrong replies", "differing_replies", TALKS, mostly(DONE, (WRONG, 0.05))),
    at(
        "5% notes reworded, no judge",
        "differing_prose",
        mostly(NOTE),
        mostly(NOTE, (OTHER_NOTE, 0.05)),
    ),
    at("5% refusals", "added_refusals", TALKS, mostly(DONE, (reply("No.", "refusal"), 0.05))),
    at("5% unjudged", "unjudged_steps", TALKS, mostly(DONE, (Decision(is_unjudged=True), 0.05))),
    at("5% more handoffs", "more_handoffs", TALKS, mostly(DONE, (HANDOFF, 0.05))),
    at("5% fewer handoffs", "fewer_handoffs", mostly(HANDOFF), mostly(HANDOFF, (DONE, 0.05))),
    at(
        "2% cut replies", "added_cut_replies", TALKS, mostly(DONE, (reply("I ref", "length"), 0.02))
    ),
    Scenario("2% failures", "added_failures", figures=sometimes(0.02, {}, failed=1)),
    Scenario(
        "2% trips",
        "added_trips",
        figures=sometimes(0.02, {"tripped": 0, "reference_tripped": 0}, tripped=1),
    ),
    Scenario(
        "5% broken assertions",
        "added_assertion_failures",
        figures=sometimes(0.05, {}, broke_assertion=1),
    ),
    Scenario("5 points less success", "lost_success", figures=outcomes),
    # With five times the cost in half of the conversations, its mean share is 2/3: a ratio of 2.
    Scenario("twice the cost", "cost", figures=sometimes(0.5, SAME_USAGE, cost_usd=5)),
    Scenario("twice the model time", "latency", figures=sometimes(0.5, SAME_USAGE, model_s=5)),
]
AWAY_FROM_LIMITS = [
    Scenario("identical", None, figures=lambda chance: SAME_USAGE, conversations=300),
    at("equal, with 30% noise", None, NOISY, NOISY, conversations=2000),
    at("equal, with 30% noise and no control", None, NOISY, NOISY, has_control=False),
    at(
        "drops 60% of writes, no control",
        None,
        STEADY,
        mostly(REFUND, (DONE, 0.6)),
        has_control=False,
    ),
]


def airline_scenarios(data):
    """A model answers with the writes and handoffs of one of gpt-4o's four trials of the case."""

    def decision(trial, keeps_writes=True):
        made = [
            (
                "handoff" if tool == airline.HANDOFF else "write",
                comparable(tool, json.dumps(given), AGENT),
            )
            for tool, given in trial[0]
            if keeps_writes or tool == airline.HANDOFF
        ]
        # A handoff's summary is worded anew each time. It takes a judge, and there is none here.
        made = [
            (effect, call._replace(arguments="{}") if effect == "handoff" else call)
            for effect, call in made
        ]
        return Decision.of(made, None, []) if made else DONE

    def model(trials, dropped):
        whole, idle = ([decision(trial, keeps) for trial in trials] for keeps in (True, False))
        return lambda chance: chance.choice(idle if chance.random() < dropped else whole)

    cases = airline.trials_by_case(data)
    for name, dropped in (
        ("gpt-4o against itself", 0),
        ("drops 60% of writes", 0.6),
        ("never writes", 1),
    ):
        models = tuple((model(trials, 0), model(trials, dropped)) for trials in cases)
        yield Scenario(f"airline: {name}", None, models, conversations=1500 if not dropped else 600)


@functools.cache
def _compared(recorded, draws):
    answered = PairDecisions(QuestionLocation("a", "v2", "d", "", "", 1), recorded, draws)
    return compare_first_draw(
        answered, AGENT, OpenQuestions({}, has_judge=False), asks_quality=False
    )


@functools.cache
def _columns(recorded, draws, control_draws):
    candidate = _compared(recorded, draws)
    controls = [_compared(recorded, control_draws)] if control_draws else []
    summary = PairSummary(
        reference="v1",
        candidate="v2",
        mode="step",
        definition="d",
        judged_steps=1,
        due_steps=1,
        has_control=bool(controls),
        scores=tuple(score(candidate, controls[0].draws if controls else None, AGENT)),
        **decision_fields([candidate], controls),
    )
    known = {"agent": "a", "labels": "{}", "active_ns": 0, "can_continue": False}
    opened = {"can_be_reviewed": bool(candidate.differences), "unasked_questions": 0}
    return summary.columns() | known | opened


def _answers(model, policy, recorded, chance):
    """Return a side's draws, as many as the shadow worker would take."""
    kind = "wrote" if recorded.writes else "read" if recorded.calls else "replied"
    draws = tuple(model(chance) for _ in range(policy.draws(kind)))
    agree = len({draw.calls for draw in draws}) == 1 if draws[1:] else None
    policy.observe(kind, differs=draws[0].calls != recorded.calls, draws_agree=agree)
    return draws


def play(scenario, seed):
    """Return one rollout's conversations, and the model calls that each took."""
    chance, rows, model_calls = random.Random(f"{scenario.name} {seed}"), [], []
    own_policy, control_policy = (DrawPolicy(DRAWS if scenario.has_control else 1) for _ in "ab")
    for number in range(scenario.conversations):
        reference, candidate = chance.choice(scenario.cases)
        recorded = reference(chance)
        draws, control_draws = _answers(candidate, own_policy, recorded, chance), ()
        if scenario.has_control and chance.random() >= scenario.failing_controls:
            control_draws = _answers(reference, control_policy, recorded, chance)
        place = {"trial_id": f"{seed} {number}", "began_ns": number}
        rows.append(_columns(recorded, draws, control_draws) | place | scenario.figures(chance))
        model_calls.append(len(draws) + len(control_draws))
    return _as_the_gate_reads(rows), model_calls


@functools.cache
def _database():
    return duckdb.connect().execute("CREATE SCHEMA stored; SET threads = 1")


def _as_the_gate_reads(rows):
    database = _database().register("played", pa.Table.from_pylist(rows, SCHEMAS["pair_summaries"]))
    database.execute("CREATE OR REPLACE VIEW stored.pair_summaries AS FROM played")
    queries = Queries("shadowloop.server.gate")
    return queries.table(database, "pairs", **NAMES, control_definition=None).combine_chunks()


def assess(table):
    evidence = GateEvidence(
        target=GateTarget(**NAMES, basis="step shadows"),
        conversations=GateConversations(table),
        reference_write_tools=_EveryTool(),
    )
    return Assessment(evidence, GateLimits(), now_s=math.inf)


class _EveryTool(frozenset):
    """The reference has a long past, in which it has used every tool."""

    def __contains__(self, tool):
        return True


def looks(most, first=15):
    count = first
    while count <= most:
        yield count
        count = math.ceil(count * BETWEEN_LOOKS)


def _ending(assessment, limit):
    """At a limit, meeting that one counts as a promotion, whatever the others say."""
    verdict = verdict_of(assessment)
    is_met = any(test.name == limit and test.status == "met" for test in assessment.tests)
    return "promote" if is_met and verdict == "hold" else verdict


def rollout(scenario, seed):
    """Return the first verdict, the conversations that counted by then, and the model calls."""
    table, model_calls = play(scenario, seed)

    def ending(count):
        return _ending(assess(table.slice(0, count)), scenario.limit)

    held = 1
    for look in looks(len(table)):
        if ending(look) != "hold":
            # The verdict came at some point since the last look.
            count = bisect.bisect(range(look), False, held, key=lambda n: ending(n) != "hold")
            evidence = assess(table.slice(0, count)).counts.evidence
            return ending(count), evidence, sum(model_calls[:count])
        held = look
    return "hold", math.inf, math.inf


@dataclass(frozen=True)
class Reviewed:
    """A candidate that rewords every reply, so that only reviews can tell."""

    name: str
    worse: float
    better: float = 0.0
    judge: Callable[[np.ndarray], np.ndarray] | None = None
    """Turns the true losses (1 worse, -1 better) into the judge's labels."""
    skips_worse: bool = False
    conversations: int = 1500
    reviews: int = 500


REWORDED = at("reworded", None, TALKS, mostly(reply("Your $20 is on its way back.")))
REVIEWED_AT_THE_LIMIT = [
    Reviewed("5% worse, no judge", 0.05),
    Reviewed("25% worse and 20% better, no judge", 0.25, 0.2),
    Reviewed("the same, a judge that is always right", 0.25, 0.2, lambda true: true),
    Reviewed(
        "the same, a judge that always prefers the candidate", 0.25, 0.2, lambda true: 0 * true - 1
    ),
    Reviewed(
        "the same, a judge that always prefers the reference", 0.25, 0.2, lambda true: 0 * true + 1
    ),
    Reviewed(
        "the same, a judge that never sees what is worse",
        0.25,
        0.2,
        lambda true: np.minimum(true, 0),
    ),
    Reviewed("5% worse, and the reviewer skips those", 0.05, skips_worse=True),
]
REVIEWED_AWAY_FROM_IT = [
    Reviewed("never worse, no judge", 0.0),
    Reviewed("20% worse and 30% better, no judge", 0.2, 0.3),
    Reviewed("the same, a judge that is always right", 0.2, 0.3, lambda true: true),
    Reviewed("40% worse, no judge", 0.4),
]


@functools.cache
def _reworded(conversations):
    return play(replace(REWORDED, conversations=conversations), 0)[0]


def reviewed_rollout(scenario, seed):
    """Return the first verdict and the reviews by then. They follow the queue's order."""
    table = _reworded(scenario.conversations)
    chances = [scenario.worse, scenario.better, 1 - scenario.worse - scenario.better]
    losses = np.random.default_rng(seed).choice([1, -1, 0], len(table), p=chances)
    verdicts = np.array(["both_fine", "reference", "candidate"])[losses]
    if scenario.judge:
        table = _with(table, judged_loss=scenario.judge(losses))
    queue, _ = assess(table).review_queue
    queue = queue[losses[queue] < 1] if scenario.skips_worse else queue
    for count in looks(scenario.reviews, first=4):
        is_waiting = ~np.isin(np.arange(len(table)), queue[:count])
        review = pa.array(verdicts, mask=is_waiting)
        verdict = verdict_of(assess(_with(table, review=review, reviewed_s=np.ones(len(table)))))
        if verdict != "hold":
            return verdict, count
    return "hold", math.inf


def _with(table, **columns):
    for name, values in columns.items():
        table = table.set_column(table.schema.get_field_index(name), name, pa.array(values))
    return table


def summary(name, endings):
    verdicts, *amounts = zip(*endings, strict=True)
    shares = [f"{verdicts.count(verdict) / len(verdicts):.1%}" for verdict in ("promote", "reject")]
    medians = [statistics.median(samples) for samples in amounts]
    cells = [
        name,
        *shares,
        *("-" if median == math.inf else f"{median:,.0f}" for median in medians),
    ]
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=100)
    parser.add_argument("--only", default="", help="Scenarios whose name has this in it.")
    parser.add_argument("--airline", type=Path, help="The folder of the public agent runs.")
    arguments = parser.parse_args()
    of_airline = airline_scenarios(arguments.airline) if arguments.airline else ()
    for columns, scenarios, play_one in (
        (["conversations", "model calls"], [*AT_LIMITS, *AWAY_FROM_LIMITS, *of_airline], rollout),
        (["reviews"], [*REVIEWED_AT_THE_LIMIT, *REVIEWED_AWAY_FROM_IT], reviewed_rollout),
    ):
        titles = ["true state", "promoted", "rejected", *(f"median {column}" for column in columns)]
        print(f"| {' | '.join(titles)} |\n|{' --- |' * len(titles)}")
        for scenario in scenarios:
            if arguments.only in scenario.name:
                endings = [play_one(scenario, seed) for seed in range(arguments.rollouts)]
                print(summary(scenario.name, endings), flush=True)


if __name__ == "__main__":
    main()
