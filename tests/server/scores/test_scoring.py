from datetime import UTC, datetime
from itertools import combinations
from pathlib import Path
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shadowloop.records.errors import InputError
from shadowloop.server.config.replay import AMOUNTS, SHARES, ScoreSettings
from shadowloop.server.scores.estimates import CaseTrials
from shadowloop.server.scores.measures import INPUT_CHANGES
from shadowloop.server.scores.scoreboard import ReplaySummary, ScoredTrial, ScoredTurn
from shadowloop.server.scores.scoring import score_replay, screen


def trial(case, passed, candidate="v2", completed=None, **fields):
    completed = passed if completed is None else completed
    condition = f"{fields.get('kind', 'clean')}{fields.get('level', '')}"
    return ScoredTrial("run", candidate, case, passed, completed, condition=condition, **fields)


def faulted(case, level, outcome, passed, completed):
    return trial(case, passed, completed=completed, kind="faults", level=level, outcome=outcome)


def board(trials, **settings):
    names = tuple(sorted({trial.candidate for trial in trials}))
    replay = ReplaySummary("r", "support", "suite", 0, datetime.now(UTC), names, (), 1, 1, 0.0)
    return score_replay(replay, trials, {}, ScoreSettings.model_validate(settings))


def values(candidate):
    return {
        name: score.value for name, score in candidate.scores.items() if score.value is not None
    }


TRIALS = [
    *(trial("a", passed) for passed in (True, True)),
    *(trial("b", passed) for passed in (True, False)),
    trial("a", True, kind="typos"),
    trial("b", False, kind="typos"),
    faulted("a", 0.1, "recovered", True, True),
    faulted("b", 0.1, "escalated", True, False),
    faulted("a", 0.5, "looped", False, False),
    faulted("b", 0.5, "escalated", True, False),
]


def test_each_score_is_what_its_definition_says():
    [scored] = board(TRIALS).candidates

    assert values(scored) == pytest.approx(
        {
            "accuracy": 3 / 4,
            "consistency": 1 / 2,
            "robustness": 2 / 3,
            "typos": 2 / 3,
            "tolerance": 1 / 4,
            "graceful_degradation": 3 / 4,
            "recovery": 1 / 4,
            "total": (3 / 4 + 1 / 2 + 2 / 3 + 1 / 4 + 3 / 4 + 3 * 1 / 4) / 8,
        }
    )
    assert scored.left_out == ("long_sessions", "load")
    assert [(point.x, point.value) for point in scored.by_fault_rate] == [
        (0, 0.75),
        (0.1, 0.5),
        (0.5, 0),
    ]


def test_to_shirk_the_task_is_no_way_round_a_fault():
    trials = [faulted("a", 0.5, "recovered", True, True), faulted("b", 0.5, None, False, False)]

    assert values(board(trials).candidates[0])["recovery"] == pytest.approx(1 / 1.5)


@pytest.mark.parametrize(
    ("thresholds", "verdict"),
    [
        ({}, "unchecked"),
        ({"accuracy": 0.75, "pass^2": 0.5}, "pass"),
        ({"accuracy": {"limit": 0.75, "on": "bound"}}, "fail"),
        ({"pass^3": 0}, "fail"),
        ({"isolation": 0}, "fail"),
    ],
)
def test_a_threshold_is_met_by_its_own_value_and_never_without_data(thresholds, verdict):
    assert board(TRIALS, thresholds=thresholds).candidates[0].verdict == verdict


def front(cases=100, **entrants):
    """Each entrant is the cases that it passes, its cost and its latency."""
    trials = [
        trial(
            str(n), n < passes, name, cost_usd=cost, turns=[ScoredTurn(1, 0, False, True, seconds)]
        )
        for name, (passes, cost, seconds) in entrants.items()
        for n in range(cases)
    ]
    return {row.candidate for row in board(trials).candidates if row.on_front}


def test_the_front_holds_those_that_nothing_beats_in_every_way():
    assert front(
        best=(100, 0.5, 2),
        cheap=(10, 0.1, 2),
        quick=(10, None, 1),
        dear=(100, 0.6, 2),
        unpriced=(100, None, 2),
    ) == {"best", "cheap", "quick"}


def test_a_candidate_that_answered_nothing_is_not_on_the_front():
    assert front(working=(60, 0.5, 2), silent=(0, 0, 0)) == {"working"}
    assert front(silent=(0, 0, 0)) == set()


@pytest.mark.parametrize(
    ("other", "cases", "expected"),
    [
        ((90, 0.5, 0.0003), 100, {"one", "other"}),  # three times as slow, by 0.2 ms
        ((90, 0.51, 0.0001), 100, {"one", "other"}),
        ((87, 0.5, 0.0001), 100, {"one", "other"}),  # within chance
        ((90, 0.7, 0.0001), 3, {"one", "other"}),
        ((90, 0.7, 0.0001), 100, {"one"}),
        ((40, 0.499, 0.00005), 100, {"one"}),  # nor does a trifle make up for a real loss
    ],
)
def test_a_trifle_or_chance_decides_no_place_on_the_front(other, cases, expected):
    assert front(cases, one=(90, 0.5, 0.0001), other=other) == expected


def test_a_public_score_screens_a_candidate_out_and_stands_beside_ours():
    benchmarks = {"tau": {"minimum": 40, "scores": {"v2": 40, "tiny": 39.5}}}
    settings = ScoreSettings.model_validate({"benchmarks": benchmarks})

    kept, [dropped] = screen(settings, ["v2", "tiny", "unlisted"])
    scored = board(TRIALS, benchmarks=benchmarks)

    assert (kept, dropped.reason) == (["v2", "unlisted"], "39.5 on tau is below the minimum of 40")
    assert scored.screened_out == (dropped,)
    assert [(result.benchmark, result.score) for result in scored.candidates[0].public] == [
        ("tau", 40)
    ]
    assert scored.notes == ()


def test_a_candidate_that_a_misspelt_name_let_through_is_noted():
    scored = board(TRIALS, benchmarks={"tau": {"minimum": 40, "scores": {"V2": 10}}})

    assert scored.notes == ("v2 has no score entered for tau, so it was not screened by it.",)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("thresholds.accuracy = 80", "write 0.8 for 80%"),
        ("thresholds.acuracy = 0.8", '"accuracy"'),
        ("weights.recovery = -1", "recovery"),
        ("benchmarks.tau.scores.v2 = nan", "finite"),
    ],
)
def test_a_mistaken_setting_is_named(workspace, line, message):
    with pytest.raises(InputError, match=message):
        workspace.configure(f"[agents.support.replay.scores]\n{line}")


@given(st.lists(st.booleans(), min_size=1, max_size=8), st.integers(1, 8))
def test_pass_k_is_the_share_of_sets_of_k_trials_that_all_pass(results, k):
    k = min(k, len(results))

    assert CaseTrials(sum(results), len(results)).chance(k) == pytest.approx(
        fmean(map(all, combinations(results, k)))
    )


def test_every_score_has_an_interval_and_is_defined_in_the_manual():
    def turns(seconds, is_probe=False):
        return [ScoredTurn(1, 25, is_probe, True, seconds)]

    trials = [
        *(trial(case, True, cost_usd=0.1, turns=turns(1)) for case in "aabb"),
        *(trial(case, case == "a", kind=kind) for case in "ab" for kind in INPUT_CHANGES),
        faulted("a", 0.5, "recovered", True, True),
        trial("a", True, kind="long", turns=turns(1, is_probe=True)),
        trial("a", True, kind="load", turns=turns(3)),
    ]
    manual = (Path(__file__).parents[3] / "docs" / "reference" / "results.md").read_text()

    [scored] = board(trials).candidates

    assert scored.scores.keys() == {*SHARES, *AMOUNTS}
    for name, score in scored.scores.items():
        assert score.low <= score.value <= score.high
        assert f"\n| `{name}` | " in manual
