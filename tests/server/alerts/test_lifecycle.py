import tomllib
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shadowloop.records.errors import InputError
from shadowloop.server.alerts.alert import Signal, advance, retire
from shadowloop.server.alerts.notifier import after_attempt, backoff_s, next_group
from shadowloop.server.config.demo import DEMO_AGENT
from shadowloop.server.config.root import parse_config

START = datetime(2026, 1, 1, tzinfo=UTC)
HOOK = '[alerts.channels.hook]\nkind = "webhook"\nurl = "http://127.0.0.1:1"\n'


def settings_of(toml):
    return parse_config(tomllib.loads(toml)).alerts


class Watch:
    def __init__(self, toml=""):
        self.settings, self.alerts = settings_of(HOOK + toml), ()

    def evaluate(self, at_s, *keys, agent="support"):
        signals = [
            Signal(rule="trip_rate", agent=agent, labels={"key": str(key)}, summary="")
            for key in keys
        ]
        now = START + timedelta(seconds=at_s)
        self.alerts = advance(self.alerts, "trip_rate", signals, self.settings, now)
        return [alert.state for alert in self.alerts]

    def send(self, at_s, error=None, meanwhile=lambda: None):
        now = START + timedelta(seconds=at_s)
        group = next_group(self.alerts, "hook", now, group_s=30, repeat_s=1000)
        meanwhile()
        self.alerts = after_attempt(self.alerts, group, "hook", now, error)
        return [(alert.labels["key"], alert.state) for alert in group]


def test_an_alert_is_pending_for_a_while_then_fires_and_resolves_once_it_has_stayed_clear():
    watch = Watch("[alerts.rules.trip_rate]\nfor_s = 10")
    assert watch.evaluate(0, "a") == watch.evaluate(9, "a") == ["pending"]
    assert watch.send(9) == []
    assert watch.evaluate(10, "a") == watch.evaluate(20) == watch.evaluate(79) == ["firing"]
    assert watch.evaluate(80) == ["resolved"]


def test_a_pending_alert_that_clears_leaves_no_trace():
    watch = Watch("[alerts.rules.trip_rate]\nfor_s = 10")
    watch.evaluate(0, "a")
    assert watch.evaluate(5) == []


def test_a_condition_that_comes_every_hour_soon_stays_one_alert():
    watch = Watch()
    for minute in range(24 * 60):
        states = watch.evaluate(minute * 60, *["a"][: minute % 60 == 0])
    assert states == ["resolved"] * 3 + ["firing"]  # held for 1, 4, 16 and then 64 minutes


def test_new_alerts_of_a_group_wait_for_each_other_and_are_repeated_together():
    watch = Watch()
    watch.evaluate(0, "a")
    assert watch.send(0) == [("a", "firing")]
    watch.evaluate(5, "a", "b", "c")
    assert watch.send(29) == []
    assert watch.send(30) == [("b", "firing"), ("c", "firing")]
    assert watch.send(999) == []
    assert watch.send(1000) == [("a", "firing"), ("b", "firing"), ("c", "firing")]


def test_an_alert_that_resolves_on_its_way_still_has_its_end_sent():
    watch = Watch("[alerts.rules.trip_rate]\nkeep_firing_s = 0")
    watch.evaluate(0, "a")
    assert watch.send(0, meanwhile=lambda: watch.evaluate(1)) == [("a", "firing")]
    assert watch.send(2) == [("a", "resolved")]


def test_a_message_that_is_refused_holds_up_no_other():
    watch = Watch()
    watch.evaluate(0, "a")
    watch.send(0, error="HTTP 400")
    watch.evaluate(1, "b", agent="billing")
    assert watch.send(1) == [("b", "firing")]


@given(
    st.lists(
        st.tuples(st.sets(st.sampled_from("abc")), st.sampled_from([None, "down"])), max_size=25
    )
)
def test_whatever_failed_the_channel_ends_up_knowing_what_fires(rounds):
    watch, open_there = Watch("[alerts.rules.trip_rate]\nkeep_firing_s = 0"), set()

    def send(at_s, error):
        for key, state in watch.send(at_s, error):
            if not error:
                (open_there.add if state == "firing" else open_there.discard)(key)

    for number, (keys, error) in enumerate(rounds):
        watch.evaluate(number * 10, *sorted(keys))
        send(number * 10, error)
    for at_s in range(300, 500, 40):
        send(at_s, None)
    assert open_there == (rounds[-1][0] if rounds else set())


def test_the_history_and_a_rules_alerts_are_bounded_but_what_is_undelivered_is_kept_longer():
    watch = Watch("[alerts.rules.trip_rate]\nkeep_firing_s = 0")
    assert len(watch.evaluate(0, *range(500))) == 100
    for number in range(1, 5):
        watch.evaluate(number, *range(number * 1000, number * 1000 + 100))
    assert watch.evaluate(9) == ["resolved"] * 500
    watch.send(10)
    assert watch.evaluate(11) == ["resolved"] * 200


def test_an_alert_whose_rule_was_switched_off_resolves():
    watch = Watch()
    watch.evaluate(0, "a")
    assert retire(watch.alerts, watch.settings, START) == watch.alerts
    [alert] = retire(watch.alerts, settings_of("[alerts.rules]\ntrip_rate = false"), START)
    assert (alert.state, alert.delivery_status("hook")) == ("resolved", "owed")


def test_retries_double_up_to_two_minutes_unless_the_channel_asks_for_longer():
    assert [backoff_s(failures, 0) for failures in (1, 2, 3, 8, 5000)] == [1, 2, 4, 30, 30]
    assert [backoff_s(1, asked) for asked in (-5, 300, 1e99)] == [1, 300, 3600]


@pytest.mark.parametrize(
    ("routing", "agent", "is_taken"),
    [
        ('severities = ["critical"]', "support", True),
        ('severities = ["warning"]', "support", False),
        ('rules = ["drift"]', "support", False),
        ('agents = ["bill*"]', "support", False),
        ('agents = ["bill*"]', "billing", True),
        ("", DEMO_AGENT, False),
    ],
)
def test_a_channel_takes_only_its_alerts_and_never_the_demos(routing, agent, is_taken):
    watch = Watch(routing)
    watch.evaluate(0, "a", agent=agent)
    assert bool(watch.send(0)) == is_taken


def test_a_rule_is_limited_overridden_or_switched_off_by_agent():
    rule = settings_of("""
        [alerts.rules.trip_rate]
        agents = ["support*"]
        window_s = 60
        for_agent = { billing = { above = 0.1 }, support-test = false }
    """).rules.trip_rate
    watched = [rule.watches(agent) for agent in ("support", "billing", "support-test", "other")]
    assert watched == [True, True, False, False]
    assert (rule.of("billing").above, rule.of("billing").window_s) == (0.1, 60)
    assert (rule.of("billing").severity, rule.of("support").above) == ("critical", None)


@pytest.mark.parametrize(
    ("toml", "said"),
    [
        ("[alerts.rules.trip_rat]", 'did you mean "trip_rate"'),
        ("[alerts.rules.silent.for_agent.a]\nat_lest_s = 1", 'did you mean "at_least_s"'),
        ("[alerts.rules.silent]\nfor_s = -1", "alerts.rules.silent.for_s"),
        ('[alerts.sql.drift]\nquery = "SELECT 1"', "name of a built-in rule"),
        ('[alerts.sql.a]\nquery = "SELECT 1"\nlabels = ["severity"]', "labels of every alert"),
        ('[alerts.channels.a]\nkind = "webhook"', 'one of "url" and "url_env"'),
        ('[alerts.channels.a]\nkind = "apprise"\nurl = "slack://SECRET"', "url_env"),
        ('[alerts.channels.a]\nkind = "apprise"\nurl_env = "slack://SECRET"', "name of an env"),
        ('[alerts.channels.a]\nkind = "webhook"\nurl = "http://a:SECRET@b"', "url_env"),
        (HOOK + 'rules = ["trips"]', 'no rule is named "trips"'),
    ],
)
def test_a_mistake_in_the_configuration_is_named_and_no_secret_is_quoted(toml, said):
    with pytest.raises(InputError, match=said) as error:
        settings_of(toml)
    assert "SECRET" not in str(error.value)


def test_a_clock_that_is_set_back_delays_an_alert_only_by_its_usual_waits():
    watch, year_s = Watch("[alerts.rules.trip_rate]\nfor_s = 10"), 365 * 86_400
    assert watch.evaluate(2 * year_s, "a") == watch.evaluate(year_s, "a") == ["pending"]
    assert (
        watch.evaluate(year_s + 10, "a")
        == watch.evaluate(year_s + 20)
        == watch.evaluate(0)
        == ["firing"]
    )
    assert watch.evaluate(60) == ["resolved"]
