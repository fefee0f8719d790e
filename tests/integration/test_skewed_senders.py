"""Spans from 1970, from the far future, and that end before they start, through `serve`."""

import time
from datetime import UTC, datetime

import httpx

from shadowloop.server.alerts.rules.groups import rule_groups
from shadowloop.server.alerts.service import evaluate
from shadowloop.server.alerts.state import read_alerts
from shadowloop.server.app.serve import run_server
from shadowloop.server.shadowing.backfill import backfill
from tests.support import otlp
from tests.support.processes import eventually
from tests.support.workspace import NO_DEFAULTS

PAGES = ["/", "/runs", "/loops", "/drift", "/rollout", "/alerts", "/metrics"]
MIRRORED = "SELECT case_id FROM comparisons ORDER BY 1"


def run(number, chat, start_ns, end_ns):
    trace = f"{number:032x}"
    step = otlp.chat([otlp.text("user", "Hello")], otlp.text("assistant", "Hello"), (9, 1))
    spans = [
        otlp.span(1, None, 0, 0, otlp.agent(conversation=chat), trace=trace),
        otlp.span(2, 1, 0, 0, step, trace=trace),
    ]
    times = {"startTimeUnixNano": str(start_ns), "endTimeUnixNano": str(end_ns)}
    return [span | times for span in spans]


def test_every_run_is_kept_shown_and_can_be_shadowed(workspace, models):
    workspace.configure(
        NO_DEFAULTS + f'[agents.support.candidates.mini]\nmodel = "m"\nbase_url = "{models.url}"'
    )
    with (
        run_server(workspace.warehouse, 0) as url,
        httpx.Client(base_url=url, timeout=60) as client,
    ):
        now_ns, second = time.time_ns(), 10**9
        spans = [
            *run(1, "1970", second, 3 * second),
            *run(2, "future", 9 * 10**18, 9 * 10**18 + 2 * second),
            *run(3, "reversed", now_ns + 5 * second, now_ns),
        ]
        assert client.post("/v1/traces", json=otlp.request(*spans)).json() == {}
        eventually(lambda: workspace.rows(MIRRORED) == [("future",), ("reversed",)], pause_s=0.5)

        run_pages = [f"/runs/{run_id}" for (run_id,) in workspace.rows("SELECT run_id FROM runs")]
        for page in (*PAGES, *run_pages):
            named = {"agent": "support"} | ({"candidate": "mini"} if page == "/rollout" else {})
            assert client.get(page, params=named).status_code == 200, page

    backfill(workspace.warehouse, "support", "mini")
    for group in rule_groups(workspace.warehouse):
        evaluate(workspace.warehouse, group, datetime.now(UTC))

    assert len(workspace.rows(MIRRORED)) == len(models.requests) == 3
    assert workspace.rows(
        "SELECT case_id, duration_s FROM runs WHERE source = 'live' ORDER BY 1"
    ) == [("1970", 2), ("future", 2), ("reversed", None)]
    assert read_alerts(workspace.store) == []
