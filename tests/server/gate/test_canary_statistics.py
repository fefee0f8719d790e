import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shadowloop.server.stats.betting import was_ever_above
from shadowloop.server.stats.matching import chance_of_streak, match_in_time
from tests.support.canaries import WEIGHTS, judge, schedule, traffic


def sides(*stretches):
    """Return start times and sides from stretches such as ("r", 100), ("rc", 30)."""
    is_canary = np.array([side == "c" for pattern, times in stretches for side in pattern * times])
    return 10.0 * np.arange(len(is_canary)), is_canary


def broken(result):
    return {limit.name for limit in result.limits if limit.status == "broken"}


@pytest.mark.parametrize("weights", WEIGHTS)
def test_a_canary_exactly_at_the_limit_is_rarely_rejected_at_any_reading(weights):
    rejected = 0
    for seed in range(4):
        chance, began_s, is_canary, badness = schedule(seed, weights, a_day=800)
        matching = match_in_time(began_s, is_canary, np.ones(len(began_s), bool))
        for _ in range(25):
            failed = 1.0 * (chance.random(len(began_s)) < 0.5 * badness + 0.05 * is_canary)
            differences = matching.means(failed, True) - matching.means(failed, False)
            rejected += was_ever_above(differences, -1, 0.05, alpha=0.05)

    assert rejected <= 5


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(["r", "c", "rc"]), st.integers(1, 30)), min_size=1))
def test_every_group_has_both_sides(stretches):
    began_s, is_canary = sides(*stretches)
    groups = match_in_time(began_s * 90, is_canary, np.ones(len(began_s), bool)).groups

    assert {*groups[is_canary]} - {-1} == {*groups[~is_canary]} - {-1} == {*range(groups.max() + 1)}


def test_a_streak_s_chance_is_that_of_drawing_the_failures_last():
    assert chance_of_streak(2, failed=1, total=3) == pytest.approx(3 / 10)


@pytest.mark.parametrize("pattern", ["c", "rc", "r" * 19 + "c", "c" * 9 + "r"])
@pytest.mark.parametrize("usual", [np.nan, 1.0, 0.4])
@pytest.mark.parametrize("runs", [1, 5])
def test_a_canary_that_fails_every_run_is_rejected_within_30_runs(pattern, usual, runs):
    began_s, is_canary = sides(("r", 100), (pattern, 30))
    kept = np.cumsum(is_canary) * runs <= 30
    began_s, is_canary = began_s[kept], is_canary[kept]
    labels = np.nan if np.isnan(usual) else np.arange(len(began_s)) * 0.618 % 1 < usual
    common = {"runs": runs, "can_continue": 1}

    assert judge(traffic(began_s, is_canary, errors=is_canary * runs, **common)).verdict == "reject"
    if (usual, runs) != (0.4, 5):  # Six failed conversations are then no surprise.
        success = np.where(is_canary, 0, labels)
        assert judge(traffic(began_s, is_canary, success=success, **common)).verdict == "reject"


@pytest.mark.parametrize("labelled_by", ["run", "conversation"])
def test_six_conversations_of_failed_runs_reject_where_the_reference_often_fails(labelled_by):
    began_s, is_canary = sides(("r", 100), ("c", 6))
    good = np.random.default_rng(0).random((106, 5)) < 0.5
    if labelled_by == "conversation":
        good[:] = (np.arange(106) % 5 < 3)[:, None]
    good[is_canary] = False
    labels = {"success": good[:, -1], "successes": good.sum(1), "unsuccessful": (~good).sum(1)}

    assert judge(traffic(began_s, is_canary, runs=5, **labels)).verdict == "reject"


def test_one_corrected_complaint_does_not_hide_the_others():
    began_s, is_canary = sides(("r", 500), ("c", 500))
    success = np.where(np.arange(1000) % np.where(is_canary, 3, 50), np.nan, 0)
    success[-2] = 1

    assert judge(traffic(began_s, is_canary, success=success)).verdict == "reject"


def test_an_outage_of_both_versions_rejects_neither():
    began_s, is_canary = sides(("r", 300), ("ccccr", 20))

    assert judge(traffic(began_s, is_canary, errors=began_s >= 2990)).verdict == "hold"


def test_a_healthy_canary_is_promoted_once_200_conversations_have_settled():
    began_s, is_canary = sides(("r", 40), ("c", 200))
    live = traffic(began_s, is_canary, can_continue=1)
    early = judge(traffic(began_s[:140], is_canary[:140]))

    assert [judge(live).verdict, judge(live, began_s[-1] + 1801).verdict] == ["hold", "promote"]
    assert early.verdict == "hold"
    assert 80 <= early.more_conversations <= 100


@pytest.mark.parametrize(
    ("column", "limit"),
    [
        ("trips", "added_trips"),
        ("assertions", "added_assertion_failures"),
        ("handoffs", "more_handoffs"),
        ("refusals", "added_refusals"),
        ("tool_errors", "added_tool_errors"),
        ("cost_usd", "cost"),
        ("duration_s", "latency"),
    ],
)
def test_each_harm_breaks_its_own_limit(column, limit):
    began_s, is_canary = sides(("r", 50), ("rrc", 60))
    values = 1 + 4 * is_canary if limit in ("cost", "latency") else is_canary

    assert broken(judge(traffic(began_s, is_canary, **{column: values}))) == {limit}


@pytest.mark.parametrize(("canary_s", "ratio"), [(0.01, 0.5), (0.02, 1), (0.1, 1)])
def test_only_a_canary_s_added_time_is_excused(canary_s, ratio):
    began_s, is_canary = sides(("r", 50), ("rc", 60))

    result = judge(traffic(began_s, is_canary, duration_s=np.where(is_canary, canary_s, 0.02)))

    [latency] = [limit for limit in result.limits if limit.name == "latency"]
    assert latency.estimate == pytest.approx(ratio)


@pytest.mark.parametrize(
    ("reference", "canary", "verdict"),
    [
        ("1111111110", "---------0", "hold"),  # failures are labelled first
        ("---------0", "---------0", "promote"),  # only failures are ever labelled
        ("---------0", "-----00000", "reject"),
        ("----------", "1111111000", "promote"),  # labelling began with the canary
        ("1---------", "0---------", "reject"),  # few labels
        ("1---------", "1---------", "promote"),
        ("1---------", "----------", "hold"),
        ("1111111111", "----------", "hold"),  # labels are yet to come
    ],
)
def test_labels_that_are_late_few_or_one_sided(reference, canary, verdict):
    began_s, is_canary = sides(("r", 1500), ("c", 1500))
    chance = np.random.default_rng(0)
    own, other = (
        chance.choice([float(label.replace("-", "nan")) for label in labels], len(began_s))
        for labels in (canary, reference)
    )

    result = judge(traffic(began_s, is_canary, success=np.where(is_canary, own, other)))

    assert result.verdict == verdict


@pytest.mark.parametrize(
    ("returned", "is_fixed", "verdict"),
    [(3, True, "reject"), (40, True, "hold"), (220, True, "promote"), (40, False, "reject")],
)
def test_a_rejected_version_that_returns_starts_afresh_if_it_is_fixed(returned, is_fixed, verdict):
    began_s, is_canary = sides(("r", 100), ("rc", 30), ("r", 100), ("rc", returned))
    errors = is_canary & ((began_s < 2000) | (not is_fixed))

    assert judge(traffic(began_s, is_canary, errors=errors)).verdict == verdict
