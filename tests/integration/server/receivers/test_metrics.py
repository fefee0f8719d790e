import contextlib
import shutil
import threading
import time

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from shadowloop.server.alerts.alert import Alert, ChannelDelivery
from shadowloop.server.analytics import cache
from shadowloop.server.app.serve import run_server
from shadowloop.server.metrics.counters import (
    MAX_LABEL_VALUES,
    LabelValue,
    admit,
    advance_counts,
    rebase_counts,
    retired_versions,
)
from shadowloop.server.metrics.gauges import alert_gauges, assembly_lag_s
from shadowloop.server.pipeline.assembler import catch_up
from tests.support import otlp
from tests.support.chats import calls, result, says, transcript, usage, user
from tests.support.processes import eventually
from tests.support.workspace import NO_DEFAULTS

DAY_US = 86_400 * 10**6
AS_PROMETHEUS = {"X-Prometheus-Scrape-Timeout-Seconds": "600"}


class Scrape:
    def __init__(self, families):
        self.samples = [sample for family in families for sample in family.samples]

    def of(self, name, **labels):
        return [
            sample
            for sample in self.samples
            if sample.name == f"shadowloop_{name}" and labels.items() <= sample.labels.items()
        ]

    def __call__(self, name, **labels):
        """The sum of these series, or None if there are none."""
        found = self.of(name, **labels)
        return sum(sample.value for sample in found) if found else None


@pytest.fixture
def serve(workspace, monkeypatch):
    """Every scrape waits for a fresh reading, however busy the machine is."""
    monkeypatch.setattr(cache.TimeAllowance, "permits", lambda *_: True)
    monkeypatch.setattr(cache.BackgroundRefresh, "wait_if_quick", lambda self, _: self.wait())

    @contextlib.contextmanager
    def serve():
        with (
            run_server(workspace.warehouse, 0) as url,
            httpx.Client(base_url=url, timeout=120) as client,
        ):

            def scrape(headers=None):
                text = client.get("/metrics", headers=headers).text
                scraped = Scrape(text_string_to_metric_families(text))
                assert scraped("metrics_failures_total") == 0
                return scraped

            yield client, scrape

    return serve


def test_live_runs_are_counted_and_no_others(workspace, serve):
    workspace.configure(
        '[agents.support]\nerror_pattern = "^Error"\nassertions.order = { first = "verify", then = "pay" }\n'
        "[prices.own]\ninput = 2\noutput = 10"
    )
    paying = [
        user("pay"),
        calls(("pay", {}), usage=usage(1000, 10)),
        result("Error: no"),
        says("Sorry", usage=usage(3000, 30)),
    ]
    workspace.add_transcripts(
        transcript(messages=paying, model="own", success=False),
        transcript(*[("get", {})] * 5, success=True),
        *(
            transcript(*[("get", {})] * 5, source=source)
            for source in ("shadow", "replay", "human")
        ),
    )

    with serve() as (_, scrape):
        seen = scrape()

    assert [seen("runs_total", success=success) for success in ("true", "false", "unknown")] == [
        1,
        1,
        None,
    ]
    assert (seen("steps_total"), seen("input_tokens_total"), seen("output_tokens_total")) == (
        8,
        4000,
        40,
    )
    assert seen("cost_usd_total") == pytest.approx((4000 * 2 + 40 * 10) / 1e6)
    assert seen("unpriced_runs_total") == 1
    assert (seen("tool_calls_total", tool="get"), seen("tool_failures_total", tool="pay")) == (5, 1)
    assert (seen("trips_total", rule="repeated_call"), seen("runs_with_trips_total")) == (1, 1)
    assert seen("assertion_failures_total", rule="order") == 1
    assert [seen("run_steps_bucket", le=le) for le in ("1.0", "2.0", "5.0", "8.0", "+Inf")] == [
        0,
        1,
        1,
        2,
        2,
    ]
    assert (seen("run_peak_context_tokens_sum"), seen("run_peak_context_tokens_count")) == (3000, 1)
    assert seen("run_duration_seconds_count") is None


def test_divergence_stands_beside_its_floor_and_the_verdict(workspace, serve):
    workspace.add_transcripts(
        *(transcript(("pay", {"n": 1}), case=case, trial=0) for case in range(4)),
        *(transcript(("pay", {"n": 1 + (case == 0)}), case=case, trial=1) for case in range(4)),
        *(transcript(version="v2", case=case) for case in range(3)),
    )

    with serve() as (_, scrape):
        seen = scrape()

    assert [seen("comparisons_total", role=role) for role in ("control", "candidate")] == [4, 3]
    assert seen("divergences_total", role="control", kind="arguments") == 1
    assert seen("divergences_total", candidate="v2", reference="v1", kind="action") == 3
    assert (seen("gate_verdict", candidate="v2", verdict="hold"), seen("gate_verdict")) == (1, 1)


def test_the_collector_counts_what_it_takes_and_refuses(serve):
    spans = [
        otlp.span(1, None, 0, 3, otlp.agent()),
        otlp.span(2, 1, 0, 1),
        otlp.span(3, 1, 0, 1, trace="00" * 16),
    ]
    with serve() as (client, scrape):
        client.post("/v1/traces", json=otlp.request(*spans))
        client.post("/v1/traces", json=[7])
        client.post("/v1/decisions", json={"agent": "support", "case": "1", "tool": None})
        client.post("/v1/traces", json={}, headers={"Host": "other.example"})
        seen = scrape()

    assert [seen("spans_total", result=result) for result in ("accepted", "refused")] == [2, 1]
    assert [
        seen("ingest_requests_total", result=result)
        for result in ("accepted", "invalid", "unavailable")
    ] == [2, 1, 0]
    assert seen("access_refusals_total", purpose="send", reason="host") == 1
    assert seen("commit_duration_seconds_count") == 2
    assert seen("run_duration_seconds_sum") == 3
    assert seen("store_bytes", part="facts") > 0


def test_no_counter_falls_or_jumps_with_a_restart_a_rebuild_or_a_new_judgement(workspace, serve):
    def failures_after(settings, case):
        workspace.configure(f"[agents.support]\n{settings}")
        workspace.add_transcripts(transcript(("get", {}), case=case))
        with serve() as (_, scrape):
            seen = scrape()
        return seen("tool_calls_total"), seen("tool_failures_total")

    assert failures_after("", 1) == (1, 0)
    assert failures_after('error_pattern = "ok"', 2) == (2, 1)  # the store has 2 failures
    assert failures_after("", 3) == (3, 1)  # and now none
    shutil.rmtree(workspace.store.root / "derived")
    assert failures_after('error_pattern = "ok"', 4) == (4, 2)


def test_a_late_span_is_added_once_and_a_new_series_starts_at_zero_for_prometheus(workspace, serve):
    root = otlp.span(1, None, 0, 9, otlp.agent())
    first, late = (otlp.span(n, 1, n, n + 0.5, otlp.chat(tokens=(n * 100, 1))) for n in (2, 3))
    with serve() as (_, scrape):
        assert scrape(AS_PROMETHEUS)("runs_total") is None
        workspace.add_spans(root, first)
        assert scrape()("runs_total") == 1
        assert (
            scrape(dict.fromkeys(AS_PROMETHEUS, "1e-9"))("runs_total") == 0
        )  # it has left by then
        assert [scrape(AS_PROMETHEUS)("runs_total") for _ in range(2)] == [0, 1]
        workspace.add_spans(first, late)
        seen = scrape(AS_PROMETHEUS)

    assert (seen("runs_total"), seen("steps_total"), seen("input_tokens_total")) == (1, 2, 500)
    assert (seen("run_steps_count"), seen("run_steps_sum")) == (1, 2)


def test_a_step_is_pending_until_its_candidate_answers(workspace, serve, models):
    may_answer = threading.Event()
    models.answer = lambda body: may_answer.wait(120) and says("hello")
    workspace.configure(
        NO_DEFAULTS + f'[agents.support.candidates.mini]\nmodel = "m"\nbase_url = "{models.url}"'
    )
    with serve() as (client, scrape):
        now = time.time() - otlp.START_NS / 1e9
        step = otlp.chat([otlp.text("user", "hi")], otlp.text("assistant", "hello"))
        spans = otlp.span(1, None, now, now + 1, otlp.agent()), otlp.span(2, 1, now, now + 1, step)
        client.post("/v1/traces", json=otlp.request(*spans))
        assert scrape()("shadow_pending_steps", candidate="mini") == 1
        may_answer.set()
        eventually(lambda: workspace.rows("FROM shadow_steps"))
        seen = scrape()

    assert (seen("shadow_pending_steps"), seen("shadow_steps_total", result="answered")) == (0, 1)


def test_the_lag_is_the_age_of_the_oldest_commit_that_the_tables_lack(workspace):
    before_s = time.time()
    workspace.add_transcripts(transcript(case="first"))
    after_s = time.time()
    workspace.add_transcripts(transcript(case="second"))

    least_s = time.time() - after_s
    assert least_s <= assembly_lag_s(workspace.warehouse) <= time.time() - before_s
    catch_up(workspace.warehouse)
    assert assembly_lag_s(workspace.warehouse) == 0


def test_clients_names_are_capped_and_stay_text(workspace, serve):
    odd = 'a"} 1\n# \\ é'
    workspace.add_transcripts(
        *(transcript((f"{n}" + "x" * 500, {}), agent=odd, version=f"v{n}") for n in range(120)),
        *(transcript(agent=f"agent {n}") for n in range(60)),
    )

    with serve() as (_, scrape):
        seen = scrape()

    assert seen("runs_total") == 180
    assert seen("runs_total", agent="(other)") == 61 - 50
    assert seen("runs_total", agent=odd, version="(other)") == 120 - 20
    assert seen("tool_calls_total", tool="(other)") == 120 - 100
    assert max(len(value) for sample in seen.samples for value in sample.labels.values()) == 100


def test_a_new_version_takes_the_place_of_an_idle_one():
    old = {LabelValue("version", "a", f"v{n}"): n for n in range(MAX_LABEL_VALUES["version"])}
    admitted, new = admit({}, old, 0), LabelValue("version", "a", "new")

    assert new not in admit(admitted, {new: DAY_US - 1, **old}, 50)
    later = {new: 2 * DAY_US, **old}
    assert admit(admitted, later, 50) == {**dict.fromkeys(old, 0), new: 50}
    assert retired_versions(admit(admitted, later, 50), later) == {("a", "v0")}


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 50)), min_size=1))
def test_a_counter_grows_by_what_its_total_gained_since_each_rebuild(readings):
    series, counts, shown, highest = ("runs", ()), {}, 0, 0
    for is_rebuilt, total in readings:
        counts = (rebase_counts if is_rebuilt else advance_counts)(counts, {series: total})
        shown += 0 if is_rebuilt else max(total - highest, 0)
        highest = total if is_rebuilt else max(highest, total)
        assert counts[series].exported == shown


def test_alerts_are_counted_by_state_and_by_how_their_delivery_stands():
    def alert(agent, state, **deliveries):
        return Alert(
            rule="silent",
            agent=agent,
            summary="",
            state=state,
            severity="info",
            since=None,
            deliveries=deliveries,
        )

    alerts = [
        alert(
            "a",
            "firing",
            pager=ChannelDelivery(error="refused"),
            mail=ChannelDelivery(told="firing"),
        ),
        alert("uncapped", "firing"),
        alert("a", "resolved"),
    ]
    seen = Scrape(alert_gauges(alerts, ["a"]))

    assert [seen("alerts", state=state) for state in ("pending", "firing", "resolved")] == [0, 2, 1]
    assert [seen("alerts_firing", agent=agent) for agent in ("a", "(other)")] == [1, 1]
    assert seen("alert_deliveries", status="failing") == 1
