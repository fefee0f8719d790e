import itertools
import json
from datetime import UTC, datetime

import pytest

import shadowloop as sl
from shadowloop.records.errors import InputError
from shadowloop.server.analytics.loops.query import read_loops
from tests.support import otlp
from tests.support.chats import calls, result, says, transcript, user
from tests.support.commands import output_of

HOUR = 3600
STEP_USD = 0.0035  # 1,000 tokens in and 100 out of gpt-4o
ERROR = {"status": {"code": 2, "message": "boom"}}
_traces = (f"{number:032x}" for number in itertools.count(1))


def run(at=0, *, conversation=None, success=None, raises=False, steps=1, version="v1", inner=()):
    """`inner` gives further spans, as arguments of `otlp.span`. The run's own span is number 1."""
    trace = next(_traces)
    said = {**otlp.agent(version=version, conversation=conversation), "shadowloop.success": success}
    return [
        otlp.span(1, 0, at, at + 50, said, trace=trace, **(ERROR if raises else {})),
        *(
            otlp.span(2 + n, 1, at + n, at + n + 1, otlp.chat(tokens=(1000, 100)), trace=trace)
            for n in range(steps)
        ),
        *(otlp.span(*given, trace=trace, **more) for *given, more in inner),
    ]


def loops_of(workspace, *runs, **options):
    workspace.add_spans(*itertools.chain(*runs))
    return read_loops(workspace.warehouse, "support", **options)[0]


def counts(rate):
    return rate.hits, rate.total


def test_a_label_speaks_for_the_unlabelled_runs_before_it(workspace):
    loops = loops_of(
        workspace,
        run(0, conversation="a", steps=2, raises=True),
        run(60, conversation="a", steps=3, success=True),
        run(120, conversation="a", success=False),
        run(180, conversation="a"),
        since=datetime.fromtimestamp(otlp.START_NS / 1e9 + 30, UTC),
    )
    whole = loops.overall
    assert (whole.runs, whole.tasks, counts(whole.success)) == (4, 3, (1, 2))
    assert [(band.least, *counts(band.success)) for band in whole.by_steps] == [
        (1, 0, 1),
        (4, 1, 1),
    ]
    assert whole.costs.per_success_usd == pytest.approx(6 * STEP_USD)
    assert loops.notes == [
        "Success rates leave out 1 task with no label. Of all 3, between 33.3% and 66.7% succeeded."
    ]


def test_without_labels_a_task_fails_by_an_error_and_the_report_says_so(workspace):
    unfinished = run(300)[1:]
    unfinished[0]["attributes"] += otlp.key_values({"gen_ai.agent.name": "support"})
    loops = loops_of(workspace, run(), run(60), run(120, raises=True), unfinished)
    assert (loops.basis, loops.overall.tasks) == ("endings", 4)
    assert counts(loops.overall.success) == (2, 3)
    assert "only means ending without an error" in loops.notes[0]


def test_a_version_without_labels_is_not_judged_by_its_errors_alone(workspace):
    loops = loops_of(
        workspace,
        *(run(success=True), run(60, raises=True)),
        *(run(120, version="v2"), run(180, version="v2", raises=True)),
    )
    assert [(part.name, part.success.rate, part.costs.failures) for part in loops.slices] == [
        ("v1", 0.5, 1),
        ("v2", None, 1),
    ]


@pytest.mark.parametrize(("model", "cost"), [("gpt-4o", 2 * STEP_USD), ("unheard-of", None)])
def test_a_sub_agents_spend_is_its_callers_but_its_steps_are_not(workspace, model, cost):
    helper = [
        (10, 1, 5, 9, otlp.agent("researcher"), {}),
        (11, 10, 6, 7, otlp.chat(tokens=(1000, 100), model=model), {}),
    ]
    whole = loops_of(workspace, run(success=True, inner=helper)).overall
    assert whole.costs.per_success_usd == pytest.approx(cost)
    assert [band.least for band in whole.by_steps] == [1]
    assert read_loops(workspace.warehouse, "researcher")[0].overall.tasks == 1


def test_retries_are_charged_their_time_and_the_model_call_that_asked(workspace):
    def asking(call_id):
        return otlp.chat(reply=otlp.asks("pay", {"n": 1}, call_id), tokens=(1000, 100))

    inner = [
        (2, 1, 0, 4, otlp.chat(), ERROR),
        (3, 1, 5, 6, asking("a"), {}),
        (4, 1, 6, 7, otlp.tool("pay", {"n": 1}, call_id="a"), ERROR),
        (5, 1, 7, 9, asking("b"), {}),
        (6, 1, 9, 12, otlp.tool("pay", {"n": 1}, call_id="b"), ERROR),
        (7, 1, 12, 19, otlp.tool("pay", {"n": 1}, "paid"), {}),  # by the agent's own code
        (8, 1, 20, 21, otlp.chat(), ERROR),  # which nothing follows
    ]
    whole = loops_of(workspace, run(steps=0, inner=inner)).overall
    tools, model = whole.recovery.retries, whole.model_retries
    assert (tools.retries, whole.recovery.unchanged_retries) == (2, 2)
    assert (tools.time_s, tools.cost_usd) == pytest.approx((2 + 3 + 7, STEP_USD))
    assert (model.retries, model.time_s, model.cost_usd) == (1, 4, None)
    assert counts(whole.recovery.recovered) == (2, 2)
    assert whole.costs.spend_usd == pytest.approx(2 * STEP_USD)


def test_a_call_beside_the_failed_one_is_no_retry_and_no_recovery(workspace):
    workspace.configure('[agents.support]\nerror_pattern = "^Error"')
    both = calls(("get", {"id": 1}), ("get", {"id": 2}))
    messages = [user("hi"), both, result("Error"), result("ok", "call_1"), says("sorry")]
    workspace.add_transcripts(transcript(messages=messages))
    recovery = read_loops(workspace.warehouse)[0].overall.recovery
    assert (counts(recovery.recovered), recovery.retries.retries) == ((0, 1), 0)


def test_failures_are_projected_from_the_agents_span_so_that_slices_add_up(workspace):
    workspace.configure("[agents.support]\nfailure_cost_usd = 4")
    runs = [run(n * 2 * HOUR, success=n % 5 > 0, version=f"v{n // 20}") for n in range(25)]
    loops = loops_of(workspace, *runs)
    ahead = loops.overall.costs.projection
    assert ahead.daily_usd == pytest.approx(5 * (4 + STEP_USD) / 2)
    assert ahead.yearly_usd == pytest.approx(365 * ahead.daily_usd)
    assert [part.costs.projection.daily_usd for part in loops.slices] == pytest.approx(
        [0.8 * ahead.daily_usd, 0.2 * ahead.daily_usd]
    )
    assert "less than a week" in loops.notes[0]


@pytest.mark.parametrize(
    ("tasks", "gap_s", "why"), [(25, 600, "span 4 hours"), (3, 30 * HOUR, "3 tasks cannot")]
)
def test_too_little_traffic_gives_no_projection_and_says_why(workspace, tasks, gap_s, why):
    loops = loops_of(workspace, *(run(n * gap_s, success=False) for n in range(tasks)))
    assert loops.overall.costs.projection is None
    assert why in loops.why_no_projection


def test_the_window_share_is_that_of_the_fullest_step(workspace):
    workspace.configure("[agents.support.breaker]\ncontext_window_tokens = 10000")
    full = [(9, 1, 5, 6, otlp.chat(tokens=(7500, 1)), {})]
    loops = loops_of(workspace, run(success=True), run(60, success=False, inner=full))
    bands = loops.overall.by_window_share
    assert [(band.least, band.below, band.failure.rate) for band in bands] == [
        (0.1, 0.25, 0),
        (0.75, 0.9, 1),
    ]


def test_slices_past_the_limit_are_shown_together_and_only_live_runs_count(workspace):
    label = 'a.b/"c~'
    workspace.add_transcripts(
        *(transcript(case=n, labels={label: f"t{min(n, 14):02}"}) for n in range(17)),
        *(transcript(case=n) for n in (20, 21)),
        *(transcript(source=source) for source in ("shadow", "human", "replay")),
    )
    [loops] = read_loops(workspace.warehouse, by=f"label:{label}")
    assert [(part.kind, part.name, part.tasks) for part in loops.slices] == [
        ("named", "t14", 3),
        ("unknown", None, 2),
        *(("named", f"t{n:02}", 1) for n in range(10)),
        ("others", None, 4),
    ]
    assert "has 16 values" in loops.notes[-1]
    assert loops.labels == [label]
    [loops] = read_loops(workspace.warehouse, by="label:tenant")
    assert loops.notes[-1] == f'No run has the label "tenant". The labels are {label}.'


def test_a_wrong_slicing_or_agent_is_refused_by_name(workspace):
    workspace.add_transcripts(transcript())
    with pytest.raises(InputError, match='cannot slice by "tenant": write version, model or label'):
        read_loops(workspace.warehouse, by="tenant")
    with pytest.raises(InputError, match='did you mean "support"'):
        read_loops(workspace.warehouse, "suport")


def test_the_command_and_the_frames_give_the_same_slices(workspace):
    workspace.add_transcripts(
        *(transcript(case=n, model="ab"[n % 2], success=n != 1) for n in range(4))
    )
    options = ("report", "--by", "model", *workspace.options)
    [agent] = json.loads(output_of(*options, "--json"))["agents"]
    assert [part["success"]["rate"] for part in agent["loops"]["slices"]] == [1, 0.5]
    printed = output_of(*options, "--loops")
    assert "Success by step count" in printed
    assert "50.0% of 2 (9% to 91%)" in printed
    frame = sl.open(workspace.store.root).loops(by="model")["slices"]
    assert list(frame["success_rate"]) == [0.75, 1, 0.5]
    assert frame["costs_projection_daily_usd"].isna().all()
