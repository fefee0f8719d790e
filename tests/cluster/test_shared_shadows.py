"""Shadow workers in processes of their own, with a real Kafka."""

import threading
import uuid
from collections import Counter
from contextlib import closing

import pytest
from kafka import KafkaProducer

from shadowloop.records.kafka import KafkaSettings
from shadowloop.server.app.serve import run_server
from tests.support.chats import says, usage
from tests.support.model_server import Raw
from tests.support.processes import eventually
from tests.support.replicas import Replicas, questions, samples, send_runs
from tests.support.workspace import NO_DEFAULTS

SHADOW = frozenset({"shadow"})


@pytest.fixture
def environment(kafka):
    name = uuid.uuid4().hex
    return {
        "SHADOWLOOP_KAFKA_BROKERS": kafka.brokers,
        "SHADOWLOOP_KAFKA_SHADOW_TOPIC": name,
        "SHADOWLOOP_KAFKA_SHADOW_GROUP": name,
    }


def candidate(models, name, settings=""):
    return f"""
        [agents.support.candidates.{name}]
        model = "{name}"
        base_url = "{models.url}"
        {settings}
    """


def ingest(workspace):
    return run_server(workspace.warehouse, 0, roles=frozenset({"ingest", "assemble"}))


def results(workspace, name):
    found = workspace.rows("SELECT candidate, result FROM shadow_steps")
    return Counter(result for whose, result in found if whose == name)


def numbered(word, count):
    return [f"{word} {number:02}" for number in range(count)]


def test_two_workers_share_the_work_and_a_budget_and_outlive_the_dispatcher(
    workspace, models, environment
):
    # A step is 100,000 tokens, which for `dear` is $0.25.
    workspace.configure(
        NO_DEFAULTS
        + candidate(models, "quick", 'api_key_env = "KEY"')
        + candidate(models, "slow", "concurrency = 2\ntimeout_s = 600")
        + candidate(models, "dear", "budget_usd_per_day = 2.1")
        + "[prices.dear]\ninput = 2.5\noutput = 0\n[prices.'*']\ninput = 0\noutput = 0"
    )
    slow_may_answer = threading.Event()

    def answer(body):
        if body["model"] == "slow":
            slow_may_answer.wait(600)
        return says("ok", usage=usage(100_000, 0))

    def lags(*workers):
        return [sample.value for sample in samples([worker.url for worker in workers], "kafka_lag")]

    models.answer = answer
    early, late = numbered("early", 30), numbered("late", 10)
    with ingest(workspace) as url, Replicas(workspace, environment) as replicas:
        dispatcher = replicas.start("shadow", KEY="first")
        other = replicas.start("shadow", KEY="second")
        eventually(lambda: len(lags(dispatcher)) == len(lags(other)) == 8)
        send_runs(url, *early, tokens=100_000)
        eventually(lambda: results(workspace, "quick") == {"answered": 30})
        eventually(lambda: results(workspace, "dear").total() == 30)
        assert questions(models, "quick") == early
        assert {"Bearer first", "Bearer second"} <= {
            headers["authorization"] for headers in models.headers
        }
        eventually(lambda: len(questions(models, "slow")) >= 4)
        eventually(lambda: sum(lags(dispatcher, other)) >= 30)

        dispatcher.kill()
        send_runs(url, *late, tokens=100_000)
        slow_may_answer.set()
        eventually(lambda: workspace.value("SELECT count(*) FROM shadow_steps") == 120, 120, 0.5)
        eventually(lambda: lags(other) == [0] * 16)

    assert questions(models, "quick") == early + late
    assert results(workspace, "slow") == {"answered": 40}
    assert len(questions(models, "slow")) == 40 + 2  # those that were in flight
    assert results(workspace, "dear") == {"answered": 8, "over_budget": 32}
    assert len(questions(models, "dear")) == 8


def test_nothing_is_lost_to_an_older_worker_a_stray_message_or_a_deleted_topic(
    workspace, models, kafka, environment, monkeypatch, caplog
):
    monkeypatch.setattr("shadowloop.server.shadowing.queue.dispatcher.FIRST_REPEAT_S", 0.5)
    monkeypatch.setattr("shadowloop.server.shadowing.queue.dispatcher._RESCAN_S", 0.5)
    settings = KafkaSettings.from_environment(environment)
    kafka.create_topic(settings.shadow_topic, partitions=2)
    workspace.configure(NO_DEFAULTS + candidate(models, "mini", "parameters = { temperature = 1 }"))
    older = workspace.warehouse
    workspace.configure(NO_DEFAULTS + candidate(models, "mini"))
    during, after = numbered("during", 20), numbered("after", 5)

    with ingest(workspace) as url, run_server(workspace.warehouse, 0, roles=SHADOW, kafka=settings):
        with run_server(older, 0, roles=SHADOW, kafka=settings):
            eventually(lambda: len(members(kafka, settings.shadow_group)) == 2)
            with closing(KafkaProducer(bootstrap_servers=kafka.brokers)) as producer:
                producer.send(settings.shadow_topic, b"\xff stray").get(30)
            send_runs(url, *during)
            eventually(lambda: "is left for a worker that has the dispatcher's" in caplog.text)
        eventually(lambda: results(workspace, "mini") == {"answered": 20})

        with kafka.admin() as admin:
            admin.delete_topics([settings.shadow_topic])
        send_runs(url, *after)
        eventually(lambda: results(workspace, "mini") == {"answered": 25}, 120, 0.5)

    assert questions(models) == after + during
    assert "passed over a message that is no shadow work" in caplog.text


def test_the_default_control_and_judge_are_shared_and_outlast_an_outage(
    workspace, models, kafka, environment, monkeypatch
):
    monkeypatch.setattr("shadowloop.server.shadowing.queue.dispatcher.FIRST_REPEAT_S", 0.5)
    monkeypatch.setattr("shadowloop.server.shadowing.queue.dispatcher._RESCAN_S", 0.5)
    monkeypatch.setattr("shadowloop.server.candidates.retries.MAX_OUTAGE_S", 0)
    settings = KafkaSettings.from_environment(environment)
    kafka.create_topic(settings.shadow_topic, partitions=2)
    workspace.configure(candidate(models, "mini") + candidate(models, "nano"))
    models.answer = lambda body: Raw(429)
    judged = "SELECT count(judge_model) FROM comparisons"

    def answer(body):
        return says('{"verdict": "same"}' if "response_format" in body else "good day to you")

    with ingest(workspace) as url, run_server(workspace.warehouse, 0, roles=SHADOW, kafka=settings):
        send_runs(url, *numbered("run", 4))
        eventually(lambda: workspace.value("SELECT count(*) FROM shadow_steps") == 12)
        models.answer = answer
        eventually(lambda: workspace.value(judged) == 12, 120, 0.5)

    answered = [outcome for outcome in workspace.outcomes() if outcome.result == "answered"]
    assert Counter(outcome.candidate for outcome in answered) == {"mini": 4, "nano": 4, "v1": 4}
    assert {outcome.payer for outcome in answered if outcome.candidate == "v1"} <= {"mini", "nano"}


def members(kafka, group):
    with kafka.admin() as admin:
        described = admin.describe_groups([group])[group]
    return described["members"] if described["group_state"] == "Stable" else []
