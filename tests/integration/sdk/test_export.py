import os
import socket
import subprocess
import sys
import textwrap
import threading

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

import shadowloop as sl
from tests.support.processes import Serve, sql
from tests.support.recording import stop_exporting


class Gate(SpanExporter):
    """A collector that answers only when it is let."""

    def __init__(self, result=SpanExportResult.SUCCESS):
        self.open = threading.Event()
        self.result = result

    def export(self, spans):
        self.open.wait()
        return self.result


def configure(**options):
    provider = TracerProvider(shutdown_on_exit=False)
    sl.configure(tracer_provider=provider, **options)
    return provider


def test_a_stuck_collector_costs_bounded_memory_and_counted_drops():
    gate = Gate()
    configure(exporter=gate)
    handle = sl.agent(lambda: sl.tool(lambda: "x" * 900_000)())

    assert all(handle() for _ in range(200))  # it would never return if it waited for the gate

    assert not sl.flush(0.05)
    stats = sl.stats()
    assert stats.delivered == 0
    assert stats.dropped + stats.queued == 400
    assert stats.dropped >= 200 - 64 * 2**20 // 900_000
    gate.open.set()
    assert sl.flush()
    assert sl.stats().delivered == stats.queued


def test_flush_is_false_while_an_exporter_fails_and_its_spans_are_kept():
    gate = Gate(SpanExportResult.FAILURE)
    gate.open.set()
    configure(exporter=gate)
    handle = sl.agent(lambda: "ok")

    handle()
    assert not sl.flush(0.05)

    gate.result = SpanExportResult.SUCCESS
    handle()
    assert sl.flush()
    assert (sl.stats().delivered, sl.stats().dropped) == (2, 0)


@pytest.mark.parametrize("listening", [False, True], ids=["down", "silent"])
def test_with_no_collector_answering_the_agent_is_unharmed(listening, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "1")
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        if listening:
            unanswered.listen()
        configure(endpoint=f"http://127.0.0.1:{unanswered.getsockname()[1]}")

        assert [sl.agent(lambda n: n * 2)(n) for n in range(100)] == list(range(0, 200, 2))
        assert not sl.flush(0.1)
        assert (sl.stats().queued, sl.stats().dropped) == (100, 0)
        stop_exporting()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Serve(tmp_path_factory.mktemp("export") / "store") as server:
        yield server


def test_an_applications_unencodable_span_does_not_cost_the_batch(server):
    provider = configure(endpoint=server.url)
    provider.get_tracer("application").start_span("bad \ud800").end()
    sl.agent(lambda: None, name="survivor")()

    sl.flush()

    assert (sl.stats().delivered, sl.stats().dropped) == (1, 1)


WORKERS = {
    "exit": "work(0); work(1)",
    "fork": """
        work(0)
        if os.fork() == 0:
            work(1)
            os._exit(0)
        os.wait()
    """,
    "process": """
        workers = [multiprocessing.get_context("fork").Process(target=work, args=(n,)) for n in (0, 1)]
        [worker.start() for worker in workers]
        [worker.join() for worker in workers]
    """,
    "pool": """
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(work, [0, 1])
    """,
    "spawned-pool": """
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.map(work, [0, 1])
    """,
}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("kind", WORKERS)
def test_a_worker_that_exits_at_once_delivers_its_spans(server, tmp_path, kind):
    script = tmp_path / "workers.py"
    script.write_text(
        "import multiprocessing, os\nimport shadowloop as sl\nsl.configure()\n"
        f"@sl.agent(name={kind!r})\ndef work(number):\n    sl.annotate(case=number)\n"
        "if __name__ == '__main__':\n" + textwrap.indent(textwrap.dedent(WORKERS[kind]), "    ")
    )
    settings = {"OTEL_EXPORTER_OTLP_ENDPOINT": server.url, "OTEL_BSP_SCHEDULE_DELAY": "600000"}

    subprocess.run(
        [sys.executable, script], env={**os.environ, **settings}, check=True, timeout=120
    )

    runs = sql(server.store, f"SELECT case_id FROM runs WHERE agent = '{kind}' ORDER BY 1")
    assert runs == [{"case_id": "0"}, {"case_id": "1"}]


def test_the_global_provider_is_joined_once_and_keeps_its_own_exporter(server):
    code = f"""
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import SimpleSpanProcessor
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
        import shadowloop as sl

        own, provider = InMemorySpanExporter(), TracerProvider()
        provider.add_span_processor(SimpleSpanProcessor(own))
        trace.set_tracer_provider(provider)
        sl.configure(endpoint={server.url!r})
        sl.configure(endpoint={server.url!r})
        sl.agent(lambda: None, name="joined")()
        print(sl.flush(), sl.stats().delivered, len(own.get_finished_spans()), trace.get_tracer_provider() is provider)
    """
    output = subprocess.check_output([sys.executable, "-c", textwrap.dedent(code)], text=True)
    assert output.split() == ["True", "1", "1", "True"]


def test_with_no_collector_the_process_exits_and_says_what_to_check():
    script = "import shadowloop as sl; sl.sdk.configure.EXIT_WAIT_S = 0.2; sl.configure(); sl.agent(lambda: 1)()"
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        env = os.environ | {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}"
        }
        done = subprocess.run(
            [sys.executable, "-c", script],
            env=env,
            capture_output=True,
            text=True,
            check=True,
            timeout=120,
        )

    assert "could not deliver 1 spans before exit: check that `shadowloop serve`" in done.stderr
