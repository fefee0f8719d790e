import contextlib
import json
import math
import re
import runpy
import subprocess
from pathlib import Path

import httpx
import pytest
import yaml
from opentelemetry.sdk.trace import TracerProvider

import shadowloop as sl
from shadowloop.server.access.policy import AccessPolicy
from shadowloop.server.access.tokens import Tokens
from shadowloop.server.analytics.cache import TimeAllowance
from shadowloop.server.app.serve import run_server
from tests.support.chats import calls, says, schema, transcript, usage
from tests.support.loops import loop, scripted
from tests.support.model_server import ModelServer
from tests.support.processes import eventually
from tests.support.prometheus import Prometheus, program
from tests.support.workspace import Workspace

FOLDER = Path(__file__).parents[3] / "dashboards"
RULES = FOLDER / "prometheus" / "rules.yml"
BOARDS = {path.name: path.read_text() for path in (FOLDER / "grafana").glob("*.json")}
TOKEN = "a-token-for-reading"
CONFIGURATION = """
[agents.support]
control = {{ base_url = "{url}" }}
judge = false
candidates.mini = {{ model = "gpt-4o-mini", base_url = "{url}" }}
assertions.order = {{ first = "verify", then = "refund" }}

[agents.billing]
drift = {{ baseline_version = "v1", min_conversations = 5 }}
"""


def converse(repeats):
    @sl.tool
    def refund(order):
        return "done"

    @sl.agent(name="support", version="v1")
    def handle():
        sl.annotate(success=repeats == 1)
        asks = [calls(("refund", {"order": 1}), usage=usage(900, 20))] * repeats
        model = scripted(*asks, says("Goodbye", usage=usage(1000, 5)))
        loop(model, {"refund": refund}, model="gpt-4o", tools=[schema("refund", "order")])

    handle()
    assert sl.flush()


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    """It has seen a server from before its first live run, which trips, until after the second."""
    workspace = Workspace(tmp_path_factory.mktemp("dashboards"))
    workspace.add_transcripts(
        *(
            transcript(
                *[("pay", {"n": n}) for n in range(writes)],
                agent="billing",
                version=version,
                case=case,
                trial=trial,
            )
            for version, trial, writes in [("v1", 0, 1), ("v1", 1, 1), ("v2", 0, 3)]
            for case in range(12)
        )
    )
    with ModelServer() as models, pytest.MonkeyPatch.context() as patch:
        # Scraped this often, a busy machine would use up its share of time and show old readings.
        patch.setattr(TimeAllowance, "permits", lambda *_: True)
        models.answer = lambda body: says("No.", usage=usage(900, 2))
        workspace.configure(CONFIGURATION.format(url=models.url))
        with (
            run_server(
                workspace.warehouse, 0, access=AccessPolicy(tokens=Tokens(read=[TOKEN]))
            ) as url,
            Prometheus(workspace.folder, url, TOKEN, [RULES]) as prometheus,
        ):
            eventually(lambda: prometheus.values("shadowloop_runs_total"))
            sl.configure(endpoint=url, tracer_provider=TracerProvider(shutdown_on_exit=False))
            converse(repeats=5)
            converse(repeats=1)
            mirrored = "sum(shadowloop_shadow_steps_total) == 2 * (6 + 2)"
            eventually(lambda: prometheus.values(mirrored), timeout_s=120, pause_s=0.2)
            prometheus.text = httpx.get(
                f"{url}/metrics", headers={"Authorization": f"Bearer {TOKEN}"}
            ).text
            yield prometheus


def as_grafana_sends(query):
    query = re.sub(r"\$__(rate_interval|range)", "5m", query)
    return re.sub(r"\$\w+", ".*", query)


def test_the_dashboards_are_what_their_generator_makes():
    assert runpy.run_path(FOLDER / "build.py")["files"]() == BOARDS


@pytest.mark.parametrize("name", sorted(BOARDS.keys() - {"kafka.json"}))
def test_every_panel_and_variable_has_data(prometheus, name):
    board = json.loads(BOARDS[name])
    queries = [target["expr"] for panel in board["panels"] for target in panel.get("targets", ())]
    variables = {variable["name"]: variable for variable in board["templating"]["list"]}
    assert len(queries) > 5
    assert set(re.findall(r"\$\{?([a-z]\w*)", BOARDS[name])) == variables.keys()

    # A fallback would give data whatever the query before it was.
    sent = [as_grafana_sends(query).removesuffix(" or vector(0)") for query in queries]

    def empty():
        return [query for query in sent if not any(map(math.isfinite, prometheus.values(query)))]

    with contextlib.suppress(AssertionError):
        eventually(lambda: not empty(), timeout_s=30, pause_s=1)
    assert empty() == []
    for variable in (variable for variable in variables.values() if variable["type"] == "query"):
        series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        assert prometheus.get(f"/label/{label}/values", **{"match[]": as_grafana_sends(series)})


def test_prometheus_sees_the_first_trip_and_takes_no_history_for_new_runs(prometheus):
    def growth(series):
        return prometheus.values(f"sum(max_over_time({series}[5m]) - min_over_time({series}[5m]))")

    assert growth('shadowloop_trips_total{rule="repeated_call"}') == [1]
    assert growth('shadowloop_runs_total{agent="support"}') == [2]
    assert growth('shadowloop_runs_total{agent="billing"}') == [0]


def test_rules_and_dashboards_name_only_series_that_exist(prometheus):
    known = set(prometheus.get("/label/__name__/values"))
    named = set(re.findall(r"(?<!:)shadowloop_\w+", RULES.read_text() + "".join(BOARDS.values())))

    # tests/cluster has the same checks for what needs Kafka.
    assert {name for name in named - known if "_kafka_" not in name} == set()
    eventually(
        lambda: prometheus.values('agent:shadowloop_runs_with_trips:ratio10m{agent="support"}')
    )
    groups = prometheus.get("/rules")["groups"]
    assert {rule["health"] for group in groups for rule in group["rules"]} == {"ok"}


def test_the_metrics_follow_prometheus_conventions_and_are_documented(prometheus):
    checked = subprocess.run(
        [program("promtool"), "check", "metrics"],
        input=prometheus.text,
        capture_output=True,
        text=True,
    )
    names = re.findall(r"^# TYPE (\w+)", prometheus.text, re.MULTILINE)
    manual = (FOLDER.parent / "docs" / "reference" / "metrics.md").read_text()

    assert checked.returncode == 0, checked.stderr
    assert all(name.startswith("shadowloop_") for name in names)
    own = [name.removeprefix("shadowloop_") for name in names if "_process_" not in name]
    assert [name for name in own if f"`{name}`" not in manual] == []


def test_every_alerting_rule_is_shown_to_fire_by_promtool():
    tests = RULES.with_name("rules.test.yml")
    tested = subprocess.run(
        [program("promtool"), "test", "rules", tests], capture_output=True, text=True
    )
    rules = [
        rule for group in yaml.safe_load(RULES.read_text())["groups"] for rule in group["rules"]
    ]
    cases = [
        case
        for test in yaml.safe_load(tests.read_text())["tests"]
        for case in test["alert_rule_test"]
    ]

    assert tested.returncode == 0, tested.stdout + tested.stderr
    assert {case["alertname"] for case in cases if case["exp_alerts"]} == {
        rule["alert"] for rule in rules if "alert" in rule
    }
