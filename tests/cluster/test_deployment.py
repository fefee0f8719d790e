"""Real runs through a whole deployment give a single process's figures, whatever fails.

The tests share one deployment. Each plays more runs, and checks all that were played so far.
SHADOWLOOP_TEST_OUTAGE_S sets how long S3 is away, and SHADOWLOOP_TEST_RUNS how many of the 115
runs are played.
"""

import json
import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from kafka import KafkaProducer

from shadowloop.server.analytics.user_sql import select
from shadowloop.server.config.file import load_config
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.storage.store import Store
from tests.support.deployment import LEASE_S, PARTITIONS, Deployment, is_rash_at, question, steps_of
from tests.support.playback import read_transcripts
from tests.support.processes import eventually, shadowloop

OUTAGE_S = float(os.environ.get("SHADOWLOOP_TEST_OUTAGE_S", LEASE_S + 2))
RUNS = int(os.environ.get("SHADOWLOOP_TEST_RUNS", "44"))
PATIENCE_S = 240
TOTALS = """
    SELECT count(*) FILTER (source = 'live' AND complete) AS runs,
           count(*) FILTER (source = 'live' AND success) AS successes,
           (SELECT count(*) FROM steps JOIN runs USING (run_id) WHERE source = 'live') AS steps,
           sum(tool_calls) FILTER (source = 'live') AS tool_calls,
           count(*) FILTER (source = 'shadow' AND complete) AS shadows,
           (SELECT count(*) FROM comparisons) AS comparisons,
           (SELECT count(*) FROM comparisons WHERE extra_writes > 0) AS wrong_writes
    FROM runs
"""
# Every column but those that hold when a process received a span or asked the candidate.
EVERY_ROW = [
    "SELECT * EXCLUDE (received_at) FROM runs WHERE source = 'live'",
    "SELECT * EXCLUDE (received_at, started_at) FROM runs WHERE source = 'shadow'",
    "SELECT steps.* FROM steps JOIN runs USING (run_id) WHERE source = 'live'",
    "SELECT * EXCLUDE (duration_s, model_s) FROM steps",
    "FROM tool_calls",
    "FROM comparisons",
    "FROM findings",
]


@pytest.fixture(scope="module")
def team(tmp_path_factory, data, kafka, s3):
    folder = tmp_path_factory.mktemp("deployment")
    settings = (data / "shadowloop.toml").read_text()
    transcripts = read_transcripts(data / "retail-gpt-4o.jsonl.gz")
    with (
        pytest.MonkeyPatch.context() as patch,
        Deployment(folder, kafka, s3, settings, transcripts) as deployment,
    ):
        for name, value in {**s3.environment, "SHADOWLOOP_CACHE": str(folder / "cache")}.items():
            patch.setenv(name, value)
        patch.setenv("SHADOWLOOP_LEASE_S", str(LEASE_S))
        deployment.start()
        yield deployment


def totals_of(transcripts):
    contexts = [asked for run in transcripts for asked, _ in steps_of(run)]
    messages = [message for run in transcripts for message in run["messages"]]
    return {
        "runs": len(transcripts),
        "successes": sum(run["success"] for run in transcripts),
        "steps": len(contexts),
        "tool_calls": sum(len(message.get("tool_calls") or ()) for message in messages),
        "shadows": len(transcripts),
        "comparisons": len(contexts),
        "wrong_writes": sum(map(is_rash_at, contexts)),
    }


def lag(team):
    """As the consumers report it; None until one of them knows."""
    for consumer in team.running("ingest"):
        if lags := consumer.samples("kafka_lag", topic=team.topic):
            return sum(lags)
    return None


def gate_result(process):
    return process.get("/gate", agent="retail", candidate="rash").raise_for_status().json()


def figures_in(part, path=()):
    """Each value of a report, by its path, but for how long the candidate's calls took."""
    if isinstance(part, list):
        part = dict(enumerate(part))
    if not isinstance(part, dict):
        return {path: part}
    is_shadows = part.get("side") == "candidate" or part.get("source") == "shadow"
    return {
        place: value
        for key, inner in part.items()
        if not (is_shadows and key.endswith("_s"))
        for place, value in figures_in(inner, (*path, key)).items()
    }


def assert_same_figures(team):
    config, expected = load_config(team.config_file), totals_of(team.played)
    shared, single = (Warehouse(Store.open(at), config) for at in (team.place, team.single_place))

    def totals(warehouse):
        return select(warehouse, TOTALS).to_pylist()[0]

    eventually(lambda: totals(shared)["comparisons"] >= expected["steps"], PATIENCE_S, 1)
    eventually(lambda: totals(single)["comparisons"] >= expected["steps"], PATIENCE_S, 1)
    eventually(lambda: lag(team) == 0, PATIENCE_S, 0.5)  # so that no repeat is still to come
    assert totals(shared) == totals(single) == expected
    for query in EVERY_ROW:
        ours, theirs = (select(store, f"{query} ORDER BY ALL") for store in (shared, single))
        assert ours.to_pylist() == theirs.to_pylist(), query
    [web] = team.running("web")
    assert gate_result(web) == gate_result(team.single)
    for process in team.processes:
        assert "Traceback" not in process.log, f"{process.name}: {process.log}"
    return shared


def test_a_deployment_gives_the_figures_of_one_process(team):
    asked_before, played_before = len(team.asked()), len(team.played)
    team.play(8)
    assert_same_figures(team)

    asked = [(who, what) for who, what in team.asked()[asked_before:] if who != "single"]
    steps = [question(sent) for run in team.played[played_before:] for sent, _ in steps_of(run)]
    assert Counter(what for _, what in asked) == Counter(steps)
    assert {who for who, _ in asked} == {worker.name for worker in team.running("shadow")}
    for consumer in team.running("ingest"):
        assert sum(consumer.samples("kafka_messages_total", result="stored")) > 0


def test_consumers_are_killed_before_and_after_the_store_has_their_batch(team):
    before, after = team.running("ingest")
    commit = f"PUT /{team.place.removeprefix('s3://')}/facts/".encode()
    before.s3.lose(commit, "request")
    after.s3.lose(commit, "answer")
    team.play(12)
    for consumer in (before, after):
        assert consumer.s3.has_lost.wait(PATIENCE_S)
    before.kill()
    after.kill()
    team.add("ingest", "ingest")
    assert_same_figures(team)


def test_consumers_and_shadow_workers_come_and_go_while_runs_arrive(team):
    leaving = team.running("ingest")[0], team.running("shadow")[0]
    with ThreadPoolExecutor() as pool:
        joining = pool.submit(team.add, "ingest", "shadow")
        team.play(2)
        joining.result()
        team.play(2)
        left = [pool.submit(worker.stop) for worker in leaving]
        team.play(2)
        assert [future.result() for future in left] == [0, 0]
    team.wait_until_shared()
    assert_same_figures(team)


def test_the_broker_is_killed_and_started_again(team):
    team.play(3)
    team.kafka.kill()
    try:
        team.play(3)
    finally:
        team.kafka.start()
    assert_same_figures(team)


def test_s3_is_away_for_longer_than_a_lease(team):
    processes, [web] = team.running(), team.running("web")
    team.play(3)
    for process in processes:
        process.s3.cut()
    back_at = time.monotonic() + OUTAGE_S
    try:
        team.play(3)
        for path in ("/", "/runs", "/report", "/api/v1/runs"):
            assert web.get(path).status_code == 503, path
        for path in ("/gate", "/gate/promote", "/gate/rollback", "/rollout"):
            assert web.get(path, agent="retail", candidate="rash").status_code == 503, path
        assert [process.get("/metrics").status_code for process in processes] == [200] * len(
            processes
        )
        eventually(lambda: lag(team), PATIENCE_S, 0.5)
        time.sleep(max(0, back_at - time.monotonic()))
        assert [process.get("/livez").status_code for process in processes] == [200] * len(
            processes
        )
    finally:
        for process in processes:
            process.s3.restore()
    assert_same_figures(team)
    assert team.running() == processes


def test_poison_in_every_partition_is_set_aside(team):
    poison = [b"\xff not OTLP %d" % number for number in range(PARTITIONS)]
    team.play(2)
    with closing(KafkaProducer(bootstrap_servers=team.kafka.brokers)) as producer:
        for partition, value in enumerate(poison):
            producer.send(team.topic, value, partition=partition).get(PATIENCE_S)
    team.play(3)
    assert_same_figures(team)
    sources = {
        f"{message.topic}/{message.partition}/{message.offset}".encode(): message.value
        for message in team.kafka.messages(team.topic)
    }
    assert (
        sorted(sources[message.key] for message in team.kafka.messages(team.dead_letters)) == poison
    )


def test_the_commands_give_one_report_and_one_verdict_from_both_stores(team):
    team.play(max(0, RUNS - len(team.played)))
    assert_same_figures(team)
    gate_results, reports = [], []
    for place in (team.place, team.single_place):
        options = "--agent", "retail", "--store", place, "--config", team.config_file, "--json"
        gate_results.append(
            json.loads(shadowloop("gate", "--candidate", "rash", *options, status=1).stdout)
        )
        reports.append(json.loads(shadowloop("report", *options).stdout))
    assert gate_results[0] == gate_results[1]
    shared, single = (figures_in(report["agents"]) for report in reports)
    assert shared == {  # sums of floats depend on their order
        path: pytest.approx(value, rel=1e-9) if isinstance(value, float) else value
        for path, value in single.items()
    }
    assert shared[0, "runs"] == len(team.played)
    dead = len(team.kafka.messages(team.dead_letters))
    note = f"{dead} Kafka messages left out: see the dead-letter topic"
    assert [report["notes"] for report in reports] == [[note] if dead else [], []]


def test_a_copy_of_a_running_deployments_facts_is_a_store_with_the_same_rows(team, s3, tmp_path):
    team.play(0 if team.played else 2)
    shared = assert_same_figures(team)
    prefix = team.place.removeprefix(f"s3://{s3.bucket}/")

    def copy_all():
        for stored in s3.client.list_objects_v2(Bucket=s3.bucket, Prefix=f"{prefix}/facts/")[
            "Contents"
        ]:
            try:
                body = s3.client.get_object(Bucket=s3.bucket, Key=stored["Key"])["Body"].read()
            except s3.client.exceptions.NoSuchKey:
                return False
            (tmp_path / stored["Key"]).write_bytes(body)
        return True

    (tmp_path / prefix / "facts").mkdir(parents=True)
    eventually(copy_all)
    restored = Warehouse(Store.open(tmp_path / prefix), shared.config)
    for query in ("FROM runs ORDER BY ALL", "FROM comparisons ORDER BY ALL"):
        assert select(restored, query).to_pylist() == select(shared, query).to_pylist()
