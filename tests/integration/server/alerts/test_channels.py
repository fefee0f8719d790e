import email
import email.policy
import json
import os
import socket
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import apprise
import pytest
from aiosmtpd.controller import Controller

from shadowloop.records.errors import InputError, StoreError
from shadowloop.server.alerts.alert import Alert, ChannelDelivery
from shadowloop.server.alerts.channels import base, webhook
from shadowloop.server.alerts.channels.base import DeliveryError, Notification
from shadowloop.server.alerts.channels.kinds import open_channel
from shadowloop.server.alerts.notifier import Notifier
from shadowloop.server.alerts.state import edit_alert_state, read_alerts
from shadowloop.server.config.alerts import AlertSettings, Channel
from tests.support.model_server import Raw
from tests.support.processes import shadowloop

BASE = "https://loop.example"
MARKUP = "<!channel> @everyone <b>x</b> [pay](http://x) =?utf-8?q?a?=\r\nBcc: evil@example.com"
SECRET = "s3cr3tS3CR3T"


def firing(**fields):
    now = datetime.now(UTC)
    given = {
        "rule": "trip_rate",
        "agent": "support",
        "summary": "it loops",
        "link": "/runs?agent=support",
    }
    return Alert(
        **{**given, **fields}, state="firing", severity="critical", since=now, fired_at=now
    )


def resolved(alert):
    return replace(alert, state="resolved", since=datetime.now(UTC), summary="it looped")


@pytest.fixture
def channel(monkeypatch):
    def opened(kind, url, **more):
        monkeypatch.setenv("CHANNEL_URL", url)
        send = open_channel("oncall", Channel(kind=kind, url_env="CHANNEL_URL", **more))
        return lambda *alerts: send(Notification(alerts, BASE, datetime.now(UTC)))

    return opened


def plugin_globals(url):
    """Apprise loads its plugins itself, so they are found through an instance. Nothing is sent."""
    return type(apprise.Apprise.instantiate(url)).send.__globals__


def test_alertmanager_keeps_one_alert_while_its_words_change_and_then_resolves_it(
    alertmanager, channel
):
    send, alert = channel("alertmanager", alertmanager.url), firing(agent=MARKUP, labels={"a": "é"})
    send(alert)
    send(replace(alert, summary="it still loops", value=0.5))
    [there] = alertmanager.active(agent=MARKUP)
    assert there["labels"] == {
        "alertname": "trip_rate",
        "agent": MARKUP,
        "a": "é",
        "severity": "critical",
        "service": "shadowloop",
    }
    assert there["annotations"]["summary"] == "it still loops"
    assert there["generatorURL"] == f"{BASE}/runs?agent=support"
    send(resolved(alert))
    assert alertmanager.active(agent=MARKUP) == []


def test_a_webhook_gets_the_documented_json_and_the_token(hook, channel, monkeypatch):
    monkeypatch.setenv("TOKEN", SECRET)
    alert = firing(value=0.5)
    channel("webhook", hook.url, token_env="TOKEN")(alert)
    moment = alert.since.isoformat(timespec="milliseconds")
    about = {"state": "firing", "rule": "trip_rate", "agent": "support"}
    listed = {
        **about,
        **{
            "id": alert.id,
            "labels": {},
            "severity": "critical",
            "summary": "it loops",
            "value": 0.5,
        },
        **{
            "since": moment,
            "fired_at": moment,
            "resolved_at": None,
            "silenced_until": None,
            "covered_by": None,
            "link": f"{BASE}/runs?agent=support",
        },
    }
    assert hook.requests == [{"version": 1, **about, "alerts": [listed]}]
    assert hook.headers[0]["authorization"] == f"Bearer {SECRET}"


def test_a_redirect_is_a_failure_and_retry_after_may_be_a_date(hook, channel):
    later = format_datetime(datetime.now(UTC) + timedelta(seconds=600), usegmt=True)
    hook.answer = lambda body: Raw(307, b"", {"location": hook.url, "retry-after": later})
    with pytest.raises(DeliveryError, match="HTTP 307") as failure:
        channel("webhook", hook.url)(firing())
    assert len(hook.requests) == 1
    assert 500 < failure.value.retry_after_s <= 600


def test_a_pagerduty_incident_is_deduplicated_and_resolved(hook, channel, monkeypatch, caplog):
    url = f"pagerduty://routing@{SECRET}"
    monkeypatch.setitem(plugin_globals(url)["PAGERDUTY_API_LOOKUP"], "us", hook.url)
    send, one, other = channel("apprise", url), firing(), firing(labels={"a": "b"})
    send(one, other)
    send(replace(one, summary="it still loops"))
    send(resolved(one))
    first, second, repeat, end = hook.requests
    assert [request["event_action"] for request in hook.requests] == ["trigger"] * 3 + ["resolve"]
    assert first["dedup_key"] == repeat["dedup_key"] == end["dedup_key"] != second["dedup_key"]
    assert first["links"] == [{"href": f"{BASE}/runs?agent=support"}]
    assert first["payload"]["severity"] == "critical"

    hook.answer = lambda body: Raw(500)
    with pytest.raises(DeliveryError) as failure:
        send(one)
    assert SECRET not in str(failure.value) + caplog.text


@pytest.mark.parametrize("options", ["", "?blocks=yes", "?format=markdown"])
def test_recorded_text_pings_nobody_in_slack(hook, channel, monkeypatch, options):
    url = f"slack://T1JJ3T3L2/A1BRTD4JD/{SECRET}{options}"
    monkeypatch.setattr(plugin_globals(url)["NotifySlack"], "webhook_url", hook.url)
    channel("apprise", url)(firing(agent=MARKUP, summary=MARKUP))
    sent = json.dumps(hook.requests, ensure_ascii=False)
    assert "everyone" in sent
    assert f"{BASE}/runs?agent=support" in sent
    assert not any(active in sent for active in ("<!", "<b", "<http://x", "@everyone", "]("))


def test_a_group_is_one_mail_in_which_recorded_text_adds_no_header(channel):
    envelopes = []

    class Inbox:
        async def handle_DATA(self, server, session, envelope):
            envelopes.append(envelope)
            return "250 OK"

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = Controller(Inbox(), hostname="127.0.0.1", port=port)
    server.start()
    try:
        send = channel(
            "apprise", f"mailto://127.0.0.1:{port}?from=loop@example.com&to=oncall@example.com"
        )
        send(*(firing(agent=MARKUP, summary=f"number {number}") for number in range(12)))
    finally:
        server.stop()
    [envelope] = envelopes
    mail = email.message_from_bytes(envelope.content, policy=email.policy.default)
    assert (envelope.rcpt_tos, mail["bcc"]) == (["oncall@example.com"], None)
    assert mail["subject"].startswith("FIRING: trip_rate for ")
    assert mail.get_content_type() == "text/plain"
    assert f"number 9\r\n{BASE}/runs?agent=support\r\n\r\nAnd 2 more" in mail.get_content()


@pytest.mark.parametrize("kind", ["webhook", "alertmanager", "apprise"])
def test_a_variable_with_no_address_is_named_and_not_quoted(channel, kind, caplog):
    with pytest.raises(InputError, match="CHANNEL_URL must hold an address") as error:
        channel(kind, f"nonsense://{SECRET}")
    assert SECRET not in str(error.value) + caplog.text


class Post:
    """A store with one alert that is due to a webhook, and a clock that is set by hand."""

    def __init__(self, store, url):
        self.store, self.start = store, datetime.now(UTC)
        self.settings = AlertSettings(channels={"hook": {"kind": "webhook", "url": url}})
        with edit_alert_state(store) as alert_state:
            alert_state.alerts = (firing(deliveries={"hook": ChannelDelivery()}),)

    def deliver(self, at_s):
        """Each time by a new notifier, as after a restart."""
        now = self.start + timedelta(seconds=at_s)
        return Notifier(self.store, self.settings, "hook", BASE, lambda: now).deliver_next()


def test_a_delivery_is_retried_across_restarts_after_the_wait_that_was_asked_for(workspace, hook):
    hook.answer_in_turn(Raw(429, SECRET.encode(), {"retry-after": "50"}), Raw(500), Raw(200))
    post = Post(workspace.store, f"{hook.url}/{SECRET}")
    assert [post.deliver(at_s) for at_s in (0, 49, 50, 51)] == [True, False, True, False]
    [alert] = read_alerts(workspace.store)
    assert alert.deliveries["hook"] == ChannelDelivery(attempts=2, error="HTTP 500")
    assert SECRET not in (workspace.store.root / "alerts" / "state.json").read_text()
    assert [post.deliver(at_s) for at_s in (52, 100)] == [True, False]
    assert read_alerts(workspace.store)[0].delivery_status("hook") == "delivered"


def test_a_message_that_breaks_its_sender_shows_as_failing_and_holds_up_no_other(
    workspace, hook, monkeypatch
):
    def post_or_break(to, body):
        if body["agent"] == "support":
            raise RuntimeError(to.url)
        base.post(to, body)

    monkeypatch.setattr(webhook, "post", post_or_break)
    post = Post(workspace.store, f"{hook.url}/{SECRET}")
    with edit_alert_state(workspace.store) as alert_state:
        alert_state.alerts += (firing(agent="sales", deliveries={"hook": ChannelDelivery()}),)

    assert [post.deliver(at_s) for at_s in (0, 1)] == [True, True]
    assert [request["agent"] for request in hook.requests] == ["sales"]
    errors = {alert.agent: alert.deliveries["hook"].error for alert in read_alerts(workspace.store)}
    assert errors == {"support": "it could not be sent (RuntimeError)", "sales": None}


def test_a_second_notifier_does_not_send_what_the_first_is_sending(workspace, hook):
    post, second = Post(workspace.store, hook.url), []
    hook.answer = lambda body: second.append(post.deliver(1)) or Raw(200)
    assert post.deliver(0)
    assert (second, len(hook.requests)) == ([False], 1)


def test_damaged_state_is_reported_to_readers_and_set_aside_by_the_writer(workspace, hook):
    Post(workspace.store, hook.url)
    (workspace.store.root / "alerts" / "state.json").write_text("{")
    with pytest.raises(StoreError, match=r"state\.json is damaged"):
        read_alerts(workspace.store)
    Post(workspace.store, hook.url)
    assert len(read_alerts(workspace.store)) == 1
    assert (workspace.store.root / "alerts" / "state.damaged").read_text() == "{"


def test_the_test_command_says_what_happened_on_each_channel(workspace, alertmanager, hook):
    workspace.configure(f"""
        [alerts.channels]
        manager = {{ kind = "alertmanager", url = "{alertmanager.url}" }}
        hook = {{ kind = "webhook", url = "{hook.url}" }}
        lost = {{ kind = "webhook", url_env = "LOST_URL" }}
        unset = {{ kind = "apprise", url_env = "UNSET_URL" }}
    """)
    env = {**os.environ, "LOST_URL": f"{alertmanager.url}/{SECRET}"}
    done = shadowloop("alerts", "--test", *workspace.options, env=env, status=1)
    assert done.stdout.splitlines() == [
        "manager: delivered",
        "hook: delivered",
        "lost: failed: HTTP 404",
        'unset: failed: "alerts.channels.unset": the environment variable UNSET_URL is not set',
    ]
    assert SECRET not in done.stderr
    assert len(alertmanager.active(alertname="test")) == 1
    assert [request["state"] for request in hook.requests] == ["firing", "resolved"]


def test_a_clock_that_is_set_back_does_not_silence_a_channel(workspace, hook):
    hook.answer_in_turn(Raw(500), Raw(200))
    post = Post(workspace.store, hook.url)

    assert [post.deliver(at_s) for at_s in (86_400, 0)] == [True, True]
