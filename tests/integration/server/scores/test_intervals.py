"""How often an interval holds the truth, where cases differ much and their trials are alike.

`pytest -s` prints the figures of docs/internals/benchmarks.md, in full with SIMULATIONS=1000.
"""

import math
import os
import random
from collections import defaultdict
from statistics import NormalDist, fmean, stdev

import pytest

from shadowloop.server.scores.estimates import (
    estimate,
    estimate_difference,
    estimate_percentile,
    estimate_sum,
    share,
)
from shadowloop.server.scores.measures import measure
from shadowloop.server.scores.scoreboard import ScoredTrial, ScoredTurn

SIMULATIONS = int(os.environ.get("SIMULATIONS", "150"))
CASES = 50
# A case's chance p has the density 2p. Logarithms of times vary by 0.4 by case and 0.3 by turn.
TRUTH = {
    "accuracy": 2 / 3,
    "consistency": 2 / 6,  # the mean of p^4
    "robustness": 0.7,
    "recovery": 0.6 * 2 / 3,
    "total": (2 / 3 + 0.7 + 3 * 0.4) / 5,
    "difference": 0.3 * 2 / 3,
    "latency_s": math.exp(0.5**2 / 2),
    "p95_latency_s": math.exp(0.5 * NormalDist().inv_cdf(0.95)),
}


def trials_of(case, chance):
    p, pace = math.sqrt(chance.random()), chance.gauss(0, 0.4)
    for _ in range(4):
        passed = chance.random() < p
        turn = ScoredTurn(1, 0, False, passed, chance.lognormvariate(pace, 0.3))
        yield ScoredTrial("", "v2", case, passed, passed, turns=[turn])
        passed = chance.random() < 0.7 * p
        yield ScoredTrial("", "v2", case, passed, passed, kind="typos")
        met = chance.random() < 0.5
        passed = not met or chance.random() < 0.6 * p
        outcome = ("recovered" if passed else "looped") if met else None
        yield ScoredTrial("", "v2", case, passed, passed, kind="faults", level=0.5, outcome=outcome)


def estimates(chance):
    trials = [trial for case in range(CASES) for trial in trials_of(str(case), chance)]
    measured, seconds = measure(trials, 4), defaultdict(list)
    for trial in trials:
        if trial.turns:
            seconds[trial.case_id].append(trial.turns[0].duration_s)
    typos = share((trial.case_id, trial.passed) for trial in trials if trial.kind == "typos")
    weights = {"accuracy": 0.2, "robustness": 0.2, "recovery": 0.6}
    return {
        **{name: estimate(measured[name]) for name in TRUTH.keys() & measured.keys()},
        "total": estimate_sum([(weight, measured[name]) for name, weight in weights.items()]),
        "difference": estimate_difference([(1, measured["accuracy"])], [(1, typos)]),
        "p95_latency_s": estimate_percentile(seconds, 0.95),
    }


@pytest.fixture(scope="module")
def simulated():
    chance = random.Random(0)
    return [estimates(chance) for _ in range(SIMULATIONS)]


@pytest.mark.parametrize("name", TRUTH)
def test_an_interval_holds_the_truth_and_is_not_much_wider_than_it_need_be(simulated, name):
    found = [scores[name] for scores in simulated]
    held = fmean(interval.low <= TRUTH[name] <= interval.high for interval in found)
    needed = 2 * 1.96 * stdev(interval.value for interval in found)
    width = fmean(interval.high - interval.low for interval in found) / needed
    print(f"\n{name}: held in {held:.1%}, at {width:.2f} times the width needed")

    assert held >= 0.93
    # A time has no ceiling, so its interval allows for a case far slower than any seen.
    assert width < (2.5 if name.endswith("_s") else 1.6)


@pytest.mark.parametrize(
    ("passed", "cases", "exact"),
    [(0, 10, (0, 0.3085)), (10, 10, (0.6915, 1)), (20, 100, (0.1267, 0.2918))],
)
def test_one_trial_a_case_gives_the_clopper_pearson_interval(passed, cases, exact):
    found = estimate(share((str(case), case < passed) for case in range(cases)))

    assert (found.low, found.high) == pytest.approx(exact, abs=0.01)
