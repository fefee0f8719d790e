import json
from datetime import UTC, datetime

import pytest

import shadowloop as sl
from shadowloop.records.errors import InputError
from shadowloop.server.config.analysis import DriftSettings
from shadowloop.server.drift.query import compare_runs, read_drift
from tests.support import shadowed
from tests.support.chats import calls, result, says, usage, user
from tests.support.commands import output_of
from tests.support.drifting import calling
from tests.support.shadowed import READ, START_S, WRITE, Answer, Turn, add_conversations, agreed

SEARCH_FELL = "The share of conversations that call search fell from 100.0% to 0.0%."
REFUND_ROSE = "The share of conversations that call refund rose from 0.0% to 100.0%."


def at(seconds):
    return datetime.fromtimestamp(START_S + seconds, UTC)


def reading(workspace, now=None, **asked):
    [drift] = read_drift(workspace.warehouse, "support", now, **asked)
    return drift


def sentences(drift):
    return sorted(shift.sentence for shift in drift.moved)


def timed(number, start_s, is_changed):
    size = 3 if is_changed else 1
    begun_s = start_s + number
    ends = {"timestamp": at(begun_s + size).isoformat(), "usage": usage(1000 * size, 0)}
    messages = [user("x" * 10 * size, timestamp=at(begun_s).isoformat())]
    if is_changed:
        messages += [
            calls(("refund", {}), **ends),
            result("Error: no", timestamp=ends["timestamp"]),
        ]
    messages += [says("done", finish_reason="length" if is_changed else "stop", **ends)]
    labels = {"region": "eu" if is_changed else "us", "request": str(begun_s)}
    return {"agent": "support", "model": "gpt-4o", "messages": messages, "labels": labels}


def test_each_metric_is_named_with_its_figures_from_a_store(workspace):
    workspace.configure(shadowed.AGENT + 'error_pattern = "^Error"')
    workspace.add_transcripts(
        *(timed(n, 0, False) for n in range(60)), *(timed(n, 7200, True) for n in range(60))
    )
    assert not reading(workspace, at(7000)).drifted
    drift = reading(workspace, at(7600))
    assert (drift.unmeasured, drift.is_stale) == (("success", "divergence"), False)
    assert sentences(drift) == [
        "The median cost rose from $1.00 to $6.00.",
        "The median input length in characters rose from 10 to 30.",
        "The median number of steps rose from 1 to 2.",
        "The median peak context in tokens rose from 1,000 to 3,000.",
        "The median time per run rose from 1.00 s to 3.00 s.",
        "The share of conversations in which refund failed rose from 0.0% to 100.0%.",
        'The share of conversations labelled region = "eu" rose from 0.0% to 100.0%.',
        'The share of conversations labelled region = "us" fell from 100.0% to 0.0%.',
        REFUND_ROSE,
        'The share of conversations with the finish reason "length" rose from 0.0% to 100.0%.',
        'The share of conversations with the finish reason "stop" fell from 100.0% to 0.0%.',
    ]
    later = reading(workspace, at(30 * 86400))
    assert (later.drifted, later.is_stale) == (True, True)


@pytest.mark.parametrize(
    ("before", "after", "said"),
    [
        ([True] * 50, [False] * 150, ["that succeed fell from 100.0% to 0.0%"]),
        ([None] * 100, [False, None] * 50, ["that are labelled a failure rose from 0.0% to 50.0%"]),
        ([False, None] * 50, [None] * 100, []),
    ],
)
def test_a_burst_is_measured_from_where_it_began(workspace, before, after, said):
    labels = [*before, *after]
    workspace.add_transcripts(*({**timed(n, 0, False), "success": s} for n, s in enumerate(labels)))
    drift = reading(workspace, at(210))
    assert sentences(drift) == [f"The share of conversations {words}." for words in said]
    assert all(shift.is_harm and shift.recent.conversations == len(after) for shift in drift.moved)


def test_a_pinned_range_stays_the_baseline_after_a_trailing_one_has_moved_on(workspace):
    days = [timed(n, day * 86400, day > 0) for day in (0, 10, 11) for n in range(40)]
    workspace.add_transcripts(*days)
    now = at(11 * 86400 + 3 * 3600)
    assert reading(workspace, now).status == "steady"
    workspace.configure(f"[agents.support.drift]\nbaseline_until = {at(3600).isoformat()}")
    assert REFUND_ROSE in sentences(reading(workspace, now))


def test_open_conversations_wait_and_one_of_many_runs_counts_once(workspace):
    add_conversations(workspace, [[Turn([READ]), Turn([READ]), Turn([WRITE])]] * 40)
    add_conversations(workspace, [[Turn([READ]), Turn([READ]), Turn([WRITE])]] * 40, start_s=3000)
    add_conversations(workspace, [[Turn([READ])]] * 60 + [[Turn([READ])] * 20], start_s=4000)
    assert reading(workspace, at(4500)).status == "steady"
    steps = next(shift for shift in reading(workspace, at(5200)).moved if shift.metric == "steps")
    assert (steps.before, steps.after) == (3, 1)
    assert (steps.baseline_conversations, steps.recent_conversations) == (80, 61)


def test_divergence_is_of_the_wholly_shadowed_conversations_and_shadows_are_no_traffic(workspace):
    workspace.configure(shadowed.AGENT)
    add_conversations(workspace, [[agreed(WRITE)] * 2] * 40)
    differs, awaited = Turn([WRITE], Answer()), Turn([WRITE])
    recent = [[agreed(WRITE), differs]] * 40 + [[agreed(WRITE), awaited]] * 20
    add_conversations(workspace, recent, start_s=7200)
    assert sentences(reading(workspace, at(8300))) == [
        "The share of conversations in which v2 diverged rose from 0.0% to 100.0%."
    ]


def test_transcripts_without_times_are_taken_in_the_order_that_they_came(workspace):
    workspace.add_transcripts(*calling("search", 59))
    assert "needs 30 settled conversations, and there are 59" in reading(workspace).reason
    workspace.add_transcripts(*calling("search", 41, trial=1), *calling("refund", 45, "v2"))
    drift = reading(workspace)
    assert sentences(drift) == [REFUND_ROSE, SEARCH_FELL]
    assert drift.moved[0].recent.description == "the last 45 conversations"
    assert reading(workspace) is drift


def test_versions_are_compared_whichever_came_first(workspace):
    workspace.add_transcripts(*calling("refund", 40, "v2"), *calling("search", 50, "v1"))
    assert sentences(reading(workspace, baseline="v1", version="v2")) == [REFUND_ROSE, SEARCH_FELL]
    assert 'did you mean "v2"?' in reading(workspace, version="v22").reason
    assert "is the baseline itself" in reading(workspace, baseline="v1", version="v1").reason
    workspace.configure('[agents."*".drift]\nbaseline_version = "v1"\nignore = ["tools.refund"]')
    assert sentences(reading(workspace)) == [SEARCH_FELL]


def test_a_pinned_version_that_still_serves_is_compared_with_its_own_past(workspace):
    workspace.configure('[agents.support.drift]\nbaseline_version = "v1"')
    workspace.add_transcripts(*calling("search", 60), *calling("refund", 30))
    assert sentences(reading(workspace)) == [REFUND_ROSE, SEARCH_FELL]


def test_any_two_sets_of_runs_can_be_compared(workspace):
    workspace.add_transcripts(*calling("search", 40), *calling("refund", 40, "v2", source="replay"))
    runs = workspace.rows("SELECT run_id FROM runs ORDER BY source")
    ids = [run_id for (run_id,) in runs]
    shifts = compare_runs(workspace.warehouse, ids[:40], ids[40:], DriftSettings())
    assert sorted(shift.sentence for shift in shifts if shift.drifted) == [REFUND_ROSE, SEARCH_FELL]
    assert compare_runs(workspace.warehouse, [], [], DriftSettings()) == ()
    assert reading(workspace).versions == ("v1",)


def test_the_command_and_sl_open_give_the_same_reading(workspace):
    workspace.add_transcripts(*calling("search", 60), *calling("refund", 60))
    assert f"  - {REFUND_ROSE}\n" in output_of("drift", *workspace.options)
    printed = json.loads(output_of("drift", "--json", *workspace.options))
    store = sl.open(workspace.store.root)
    assert printed == [record.as_json() for record in store.drift()]
    assert (printed[0]["status"], printed[0]["drifted"]) == ("drifted", True)
    assert 'did you mean "support"?' in store.drift("suport")[0].reason


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ('ignore = ["label.id"]', 'did you mean "labels"?'),
        ("baseline_since = 2026-01-01", 'needs "baseline_until"'),
        ("baseline_since = 2026-01-02\nbaseline_until = 2026-01-01", "must be before"),
        ("window_hours = 0", "agents.support.drift.window_hours"),
    ],
)
def test_a_mistake_in_the_settings_is_named(workspace, line, said):
    with pytest.raises(InputError) as refused:
        workspace.configure(f"[agents.support.drift]\n{line}")
    assert said in str(refused.value)
