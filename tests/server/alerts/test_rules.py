import time
from datetime import UTC, datetime

import numpy as np
import pytest

from shadowloop.records.base import derive_id
from shadowloop.server.alerts.rules.activity import silent
from shadowloop.server.alerts.rules.groups import rule_groups
from shadowloop.server.alerts.rules.traffic import TrafficRate
from shadowloop.server.alerts.service import evaluate
from shadowloop.server.alerts.state import read_alerts
from shadowloop.server.config.alerts import SilentRule
from shadowloop.server.facts.outcomes import Activation
from shadowloop.server.shadowing.experiments import candidates_of
from tests.support import otlp, shadowed
from tests.support.chats import transcript
from tests.support.shadowed import WRITE, Answer, Turn

HOUR, DAY = 3600, 86_400
LOOP = [("track", {})] * 6


def ago(seconds):
    return int(time.time() - shadowed.START_S - seconds)


def run(ago_s, *calls, seconds=1, name="", conversation=None, ended=True, step_s=0.1):
    trace, at_s = derive_id(str(ago_s), name).ljust(32, "0"), ago(ago_s) - seconds
    root = otlp.agent(conversation=conversation)
    spans = [otlp.span(1, None, at_s, at_s + seconds, root, trace=trace)] if ended else []
    for step, call in enumerate(calls):
        asked = otlp.chat([otlp.text("user", "help")], otlp.asks(*call, f"c{step}"))
        start_s = at_s + step * step_s
        spans.append(otlp.span(2 * step + 2, 1, start_s, start_s + 0.04, asked, trace=trace))
        done = otlp.tool(*call, "ok", f"c{step}")
        spans.append(otlp.span(2 * step + 3, 1, start_s + 0.05, start_s + 0.09, done, trace=trace))
    return spans


def add(workspace, *runs):
    workspace.add_spans(*(span for spans in runs for span in spans), service="support")


def check_of(workspace, rule):
    return next(
        group.checks[rule] for group in rule_groups(workspace.warehouse) if rule in group.checks
    )


def seen(workspace, rule, later_s=0):
    return check_of(workspace, rule)(time.time() + later_s)


def look(workspace):
    for group in rule_groups(workspace.warehouse):
        evaluate(workspace.warehouse, group, datetime.now(UTC))
    return read_alerts(workspace.store)


def test_the_first_trip_is_news_for_five_minutes(workspace):
    add(workspace, *(run(600 + n * 60) for n in range(200)), run(5, *LOOP))
    [signal] = seen(workspace, "trip_rate")
    assert (
        signal.summary
        == "support v1 tripped repeated_call in 1 of 201 recent conversations; it had not done so before"
    )
    assert signal.link.startswith("/runs?agent=support&source=live&flagged=trip&since=")
    assert seen(workspace, "trip_rate", later_s=300) == []


def test_a_trip_that_came_while_evaluations_were_held_up_is_still_news_once(workspace):
    add(workspace, *(run(HOUR + n * 60) for n in range(20)))
    check, now_s = check_of(workspace, "trip_rate"), time.time()
    assert check(now_s - 900) == []

    add(workspace, run(800, *LOOP))

    assert [signal.rule for signal in check(now_s)] == ["trip_rate"]
    assert check(now_s + 1) == []


def test_where_trips_are_usual_only_a_surge_of_conversations_fires(workspace):
    add(workspace, *(run(600 + n * 60, *LOOP * (n % 20 == 10)) for n in range(200)))
    add(workspace, *(run(50 + n, *LOOP, conversation="one") for n in range(9)))
    assert seen(workspace, "trip_rate") == []
    add(workspace, *(run(5 + n, *LOOP) for n in range(9)))
    [signal] = seen(workspace, "trip_rate")
    assert signal.summary.endswith("in 10 of 10 recent conversations; the usual is 5.0%")
    workspace.configure('[alerts.rules.trip_rate]\nignore = ["repeated_*"]')
    assert seen(workspace, "trip_rate") == []


def test_an_agent_that_always_trips_never_makes_that_usual(workspace):
    add(workspace, *(run(5 + n * 600, *LOOP) for n in range(30)))
    assert [signal.value for signal in seen(workspace, "trip_rate")] == [1]


def test_a_lone_trip_after_a_clean_week_is_news_only_if_that_is_asked_for(workspace):
    add(workspace, run(9 * DAY, *LOOP), *(run(600 + n * 60) for n in range(20)), run(5, *LOOP))
    assert seen(workspace, "trip_rate") == []
    workspace.configure("[alerts.rules.trip_rate]\nfirst_in_a_week = true")
    [signal] = seen(workspace, "trip_rate")
    assert signal.summary.endswith("it had not done so in the week before")


def test_a_broken_assertion_is_its_own_alert_and_no_trip(workspace):
    workspace.configure(
        '[agents.support.assertions]\norder = { name = "verify_first", first = "verify", then = "refund" }'
    )
    add(workspace, run(9, ("verify", {}), ("refund", {})), run(5, ("refund", {})))
    [signal] = seen(workspace, "assertion_failures")
    assert (signal.labels, signal.value) == ({"assertion": "verify_first"}, 0.5)
    assert seen(workspace, "trip_rate") == []


def test_a_run_that_pauses_between_its_steps_is_a_runaway_while_it_gains_steps(workspace):
    spans = run(1000, *LOOP * 3, ended=False, step_s=55)
    check = check_of(workspace, "runaway")
    add(workspace, spans[:28])
    assert check(time.time()) == []
    add(workspace, spans[28:])
    [signal] = check(time.time())
    assert "still going at step 18 that tripped repeated_call at step 5" in signal.summary
    assert check(time.time() + 301) == []


def test_a_run_that_has_ended_is_not_still_going(workspace):
    root, *steps = run(5, *LOOP * 3)
    add(workspace, steps)
    group = rule_groups(workspace.warehouse)[0]

    def runaway():
        evaluate(workspace.warehouse, group, datetime.now(UTC))
        return next(alert for alert in read_alerts(workspace.store) if alert.rule == "runaway")

    assert "still going" in runaway().summary
    add(workspace, [root])
    alert = runaway()
    assert alert.summary.endswith("tripped repeated_call at step 5 and went on to at least step 18")


def test_tail_latency_fires_on_many_slow_runs_and_not_on_one(workspace):
    add(workspace, *(run(600 + n * 60, seconds=2) for n in range(100)), run(30, seconds=9))
    assert seen(workspace, "tail_latency") == []
    add(workspace, *(run(5 + n, seconds=9) for n in range(9)))
    [signal] = seen(workspace, "tail_latency")
    assert (
        signal.summary
        == "support v1 took over 4.0 s in 10 of 10 recent conversations, and its usual p95 is 2.0 s"
    )
    workspace.configure("[alerts.rules.tail_latency.for_agent.support]\nabove_s = 10")
    assert seen(workspace, "tail_latency") == []


def test_imports_page_nobody(workspace):
    workspace.add_transcripts(*(transcript(*LOOP, case=str(n)) for n in range(20)))
    add(workspace, *(run(2 * HOUR + n * 120, *LOOP[: n % 2 * 6]) for n in range(60)))
    add(workspace, run(3 * HOUR, *LOOP * 3, ended=False, name="cut off"))
    assert workspace.value("SELECT count(*) FROM findings WHERE rule = 'repeated_call'") == 51
    assert look(workspace) == []


def test_an_agent_with_a_run_a_minute_is_silent_after_twenty_minutes(workspace):
    add(workspace, *(run(n * 60) for n in range(90)))
    assert seen(workspace, "silent", later_s=15 * 60) == []
    [signal] = seen(workspace, "silent", later_s=25 * 60)
    assert signal.summary.startswith("support has sent nothing for 25 minutes")


def office_hours(until_s):
    """Five conversations a minute from 9 to 17 on weekdays, from a Monday on."""
    minutes_s = np.arange(0, until_s, 60.0)
    hours = minutes_s % DAY / HOUR
    minutes_s = minutes_s[(hours >= 9) & (hours < 17) & (minutes_s // DAY % 7 < 5)]
    return TrafficRate("support", minutes_s[-1] + 50, minutes_s, np.full(len(minutes_s), 5))


@pytest.mark.parametrize(
    ("stopped_s", "now_s", "is_silent"),
    [
        (2 * DAY + 17 * HOUR, 3 * DAY + 8 * HOUR, False),  # a night in its first week
        (18 * DAY + 17 * HOUR, 21 * DAY + 8 * HOUR, False),  # a weekend
        (18 * DAY + 17 * HOUR, 21 * DAY + 9.25 * HOUR, True),  # not back on Monday
        (15 * DAY + 11 * HOUR, 15 * DAY + 11.2 * HOUR, True),
        (15 * DAY + 11 * HOUR, 23 * DAY, False),  # retired
        (9.5 * HOUR, 10 * HOUR, False),  # someone tried it for half an hour
    ],
)
def test_silence_is_judged_by_the_agents_own_hours(stopped_s, now_s, is_silent):
    assert any(silent(office_hours(stopped_s), SilentRule(), now_s)) == is_silent


def shadowing(workspace):
    workspace.configure(shadowed.AGENT + 'gate.settle_after_s = 0\ncandidates.v2.model = "new"')
    config = workspace.warehouse.config
    digests = tuple(candidate.digest(config) for candidate in candidates_of("support", config))
    workspace.commit([Activation(started_ns=otlp.START_NS, candidates=digests).as_fact()])


@pytest.mark.parametrize(
    ("answer", "cause"), [(None, "not got to them"), (Answer(result="failed"), "calls fail")]
)
def test_a_shadow_that_stopped_is_named_with_the_cause_until_it_answers(workspace, answer, cause):
    shadowing(workspace)
    shadowed.add_conversations(workspace, [[Turn((), answer)]] * 5, "step", ago(60))
    assert seen(workspace, "shadow_stopped") == []
    [signal] = seen(workspace, "shadow_stopped", later_s=300)
    assert signal.labels == {"candidate": "v2"}
    assert signal.summary.endswith(cause)
    shadowed.add_conversations(workspace, [[shadowed.agreed()]], "step", ago(10))
    assert seen(workspace, "shadow_stopped", later_s=300) == []


def test_divergence_fires_when_the_gate_rejects(workspace):
    shadowing(workspace)
    shadowed.add_conversations(workspace, [[shadowed.agreed(WRITE)]] * 3, "step", ago(200))
    assert seen(workspace, "divergence") == []
    shadowed.add_conversations(workspace, [[Turn((WRITE,), Answer())]] * 40, "step", ago(100))
    [signal] = seen(workspace, "divergence")
    assert signal.summary.startswith(
        "the gate rejects v2 for support: v2 left out or changed a refund call"
    )
    assert signal.link == "/rollout?agent=support&candidate=v2"


def test_drift_names_what_moved(workspace):
    add(workspace, *(run(1800 + n * 1200, ("lookup", {})) for n in range(250)))
    assert seen(workspace, "drift") == []
    add(workspace, *(run(700 + n * 5, ("escalate", {})) for n in range(200)))
    [signal] = seen(workspace, "drift")
    assert "escalate" in signal.summary
    assert signal.link == "/drift?agent=support"


def only_sql(workspace, rules):
    off = "\n".join(
        f"{name} = false"
        for name in (
            "runaway",
            "trip_rate",
            "assertion_failures",
            "tail_latency",
            "silent",
            "shadow_stopped",
            "divergence",
            "drift",
        )
    )
    workspace.configure(f"[alerts.rules]\n{off}\n[alerts.sql]\n{rules}")


def test_each_row_of_the_users_query_is_an_alert_whose_numbers_may_change(workspace):
    query = "SELECT /* é; */ agent, tool, count(*) AS value FROM tool_calls JOIN runs USING (run_id) GROUP BY ALL; -- note"
    only_sql(workspace, f'busy.query = "{query}"')
    add(workspace, run(9, ("a", {}), ("b", {})))
    look(workspace)
    add(workspace, run(5, ("a", {})))
    alerts = {
        (alert.rule, alert.agent, alert.labels["tool"], alert.value, alert.state)
        for alert in look(workspace)
    }
    assert alerts == {("busy", "support", "a", 2, "firing"), ("busy", "support", "b", 1, "firing")}


@pytest.mark.parametrize(
    ("query", "said"),
    [
        ("SELECT nonsense FROM runs", "nonsense"),
        ("DROP VIEW runs", "must be one SELECT"),
        ("SELECT sum(hash(range)) FROM range(1e13::BIGINT)", "took longer than 1 s"),
        ("SELECT range::TEXT AS number FROM range(1e13::BIGINT)", "over 100 alerts"),
        ("SELECT 'a' AS severity", 'rename the column "severity"'),
        ("FROM read_text('settings.toml')", "Permission"),
    ],
)
def test_a_broken_query_is_reported_resolves_nothing_and_stops_no_other_rule(
    workspace, query, said
):
    def rules(first):
        return f'one = {{ query = "{first}", timeout_s = 1, keep_firing_s = 0 }}\nother.query = "SELECT 1"'

    only_sql(workspace, rules("SELECT 'x' AS kept"))
    look(workspace)
    only_sql(workspace, rules(query))
    alerts = look(workspace)
    assert {alert.state for alert in alerts} == {"firing"}
    assert {alert.rule for alert in alerts} == {"one", "other", "rule_failed"}
    [failure] = [alert for alert in alerts if alert.rule == "rule_failed"]
    assert (failure.labels, said in failure.summary) == ({"failed_rule": "one"}, True)
