import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx

from tests.support import otlp
from tests.support.chats import says
from tests.support.processes import Serve, eventually
from tests.support.workspace import NO_DEFAULTS


def run_spans(number):
    trace = f"{number + 1:032x}"
    step = otlp.chat([otlp.text("user", f"question {number}")], otlp.text("assistant", "answer"))
    return [
        otlp.span(1, 0, 0, 2, otlp.agent(), trace=trace) | {"endTimeUnixNano": str(2**62)},
        otlp.span(2, 1, 0, 1, step, trace=trace),
    ]


def test_killing_the_server_under_load_loses_no_acknowledged_span(workspace):
    acknowledged, numbers = set(), itertools.count()

    def send_until_it_dies(url):
        with httpx.Client(timeout=60) as client:
            for _ in range(2_000):
                batch = [next(numbers) for _ in range(10)]
                spans = [span for number in batch for span in run_spans(number)]
                try:
                    client.post(f"{url}/v1/traces", json=otlp.request(*spans)).raise_for_status()
                except httpx.TransportError:
                    return
                acknowledged.update(f"{number + 1:032x}" for number in batch)

    for runs in (500, 3_000, 6_000):
        with ThreadPoolExecutor(4) as pool, Serve(workspace.store.root) as server:
            senders = [pool.submit(send_until_it_dies, server.url) for _ in range(4)]
            eventually(lambda runs=runs: len(acknowledged) >= runs)
            server.kill()
        assert [sender.result() for sender in senders] == [None] * 4

    stored = workspace.rows("SELECT trace_id FROM runs WHERE complete AND steps = 1")
    assert acknowledged <= {trace_id for (trace_id,) in stored}
    assert len(stored) == len(set(stored))


def test_shadowing_resumes_after_a_crash_with_no_run_lost_or_counted_twice(workspace, models):
    workspace.configure(
        NO_DEFAULTS
        + f'[agents.support.candidates.mini]\nmodel = "m"\nbase_url = "{models.url}"\nconcurrency = 4'
    )
    asked, crashed = itertools.count(), threading.Event()
    models.answer = lambda body: (next(asked) < 10 or crashed.wait(120)) and says("ok")
    spans = [span for number in range(30) for span in run_spans(number)]

    with Serve(workspace.store.root, "--config", workspace.config_file) as server:
        httpx.post(f"{server.url}/v1/traces", json=otlp.request(*spans)).raise_for_status()
        eventually(lambda: len(models.requests) == 14)
        # With the candidate stuck, ingest goes on.
        httpx.post(f"{server.url}/v1/traces", json=otlp.request(*run_spans(30))).raise_for_status()
        assert workspace.value("SELECT count(*) FROM runs WHERE source = 'live'") == 31
        server.kill()
    crashed.set()
    with Serve(workspace.store.root, "--config", workspace.config_file):
        eventually(lambda: workspace.value("SELECT count(*) FROM comparisons") >= 31)

    assert workspace.rows(
        "SELECT count(*), count(DISTINCT reference_run_id), max(kind) FROM comparisons"
    ) == [(31, 31, "same")]
    assert len(models.requests) == 31 + 4  # only the four in flight were asked again
