"""Assembly on a real Dask scheduler with two worker processes gives the local tables."""

import logging
import os
import random
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shadowloop as sl
from benchmarks.sending import send
from benchmarks.workload import interleave, record, requests
from shadowloop.records.errors import ClusterError, InputError
from shadowloop.server.ingest.importer import import_files
from shadowloop.server.ingest.otlp_json import read_json
from shadowloop.server.pipeline import assembler
from shadowloop.server.pipeline.assembler import Assembler, check_cluster, rebuild
from shadowloop.server.pipeline.dask import executor, worker
from shadowloop.server.pipeline.tables import SCHEMAS
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.retention.erasure import erase
from shadowloop.server.storage.fact_reader import FactReader
from tests.support import otlp, shadowed
from tests.support.dask_cluster import DaskCluster
from tests.support.examples import example_count
from tests.support.otlp import agent, asks, chat, span, text, tool
from tests.support.playback import read_transcripts
from tests.support.processes import Serve, eventually, shadowloop
from tests.support.relay import Relay
from tests.support.services import free_port
from tests.support.workspace import Workspace, unchecked

# The assertion notes which process runs it. The first to find the trap stops there, in mid-task.
CHECKS = """
import os, time
from pathlib import Path

HERE = Path(__file__).parent

def is_brief(run):
    (HERE / "seen" / str(os.getpid())).touch()
    try:
        (HERE / "trap").rename(HERE / f"caught-{os.getpid()}")
    except FileNotFoundError:
        return len(run.events) < 30
    while (HERE / f"caught-{os.getpid()}").exists():
        time.sleep(0.05)
    return len(run.events) < 30

def same_booking(tool, reference, candidate):
    (HERE / "seen" / str(os.getpid())).touch()
    return reference.get("reservation_id") == candidate.get("reservation_id")
"""
SETTINGS = """
[agents."*"]
read_tools = ["get_*", "find_*", "list_*", "search_*", "calculate", "think"]
comparator = "checks:same_booking"
assertions.python = ["checks:is_brief"]
breaker = { max_repeats = 2 }
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with DaskCluster(tmp_path_factory.mktemp("dask")) as started:
        started.add_workers("first", "second")
        yield started


@pytest.fixture(autouse=True)
def _own_connections(monkeypatch):
    made = {}
    monkeypatch.setattr(
        assembler, "cluster_at", lambda at: made.setdefault(at, executor.DaskCluster(at))
    )
    yield
    for client in made.values():
        client.close()


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / "checks.py").write_text(CHECKS)
    (tmp_path / "seen").mkdir()
    workspace = Workspace(tmp_path)
    workspace.configure(SETTINGS)
    return workspace


@pytest.fixture(scope="module")
def airline(data):
    runs = read_transcripts(data / "airline-gpt-4o.jsonl.gz")
    cases = sorted({run["case"] for run in runs})[:5]
    return [run for run in runs if run["case"] in cases]


def on(address, workspace):
    return Warehouse(workspace.store, workspace.warehouse.config, address)


def tables(workspace):
    """Every row of every table as it stands, with nothing caught up."""

    def read(connection):
        query = "SELECT CAST(rows AS VARCHAR) FROM (SELECT * EXCLUDE (revision) FROM stored.{}) rows ORDER BY 1"
        return {name: connection.sql(query.format(name)).fetchall() for name in SCHEMAS}

    return unchecked(workspace.warehouse).read(read)


def report_of(workspace):
    return workspace.report() | {"generated_at": None}


def local_tables(workspace):
    rebuild(workspace.warehouse)
    return tables(workspace)


def assemblers(workspace):
    """The processes that have run the assertion since this was last asked."""
    files = list((workspace.folder / "seen").iterdir())
    for file in files:
        file.unlink()
    return {int(file.name) for file in files}


def pids(cluster):
    return {process.pid for process in cluster.workers.values() if process.poll() is None}


def step(working, workspace):
    working.assemble(FactReader(workspace.store).watermarks())


def test_a_rebuild_gives_the_local_tables_and_report(cluster, workspace, airline, data):
    operators = read_transcripts(data / "helpdesk-operators.jsonl.gz")[:10]
    import_files(workspace.store, [workspace.write(*airline, *operators)])
    import_files(workspace.store, sorted((data / "otlp").iterdir()))
    differs = shadowed.Turn((shadowed.WRITE,), shadowed.Answer((shadowed.OTHER_WRITE,)))
    shadowed.add_conversations(workspace, [[shadowed.agreed(shadowed.READ), differs]] * 3)
    expected, report = local_tables(workspace), report_of(workspace)
    assert all(expected[name] for name in ("comparisons", "findings", "shadow_steps", "sources"))
    assert assemblers(workspace) == {os.getpid()}

    done = shadowloop("assemble", "--rebuild", "--cluster", cluster.address, *workspace.options)

    assert done.stderr.startswith("Rebuilt the tables from")
    assert assemblers(workspace) == pids(cluster)
    assert tables(workspace) == expected
    assert report_of(workspace) == report


def test_serve_gives_the_local_tables_when_spans_come_late(cluster, workspace, airline):
    spans = list(interleave(record(airline)))
    bodies, _ = requests([*(span for n, span in enumerate(spans) if n % 9), *spans[::9]], size=250)
    environment = {**os.environ, "SHADOWLOOP_CLUSTER": cluster.address}
    options = "--role", "ingest,assemble", "--config", workspace.config_file
    with Serve(workspace.folder / "store", *options, env=environment) as server:
        for body in bodies:
            send(server.url, [body], senders=1)
            goal = FactReader(workspace.store).watermarks()
            eventually(lambda goal=goal: workspace.warehouse.includes(goal))
        refused = shadowloop("assemble", "--rebuild", *workspace.options, status=2)

    assert "another process is assembling" in refused.stderr
    assert "warning" not in server.log
    assert assemblers(workspace) == pids(cluster)
    live, report = tables(workspace), report_of(workspace)
    assert len(live["runs"]) == len(airline)
    assert live == local_tables(workspace)
    assert report == report_of(workspace)


def tangled_facts():
    """Turns of four conversations, with traces that hold two of them, and with echoes."""
    facts = []
    for number in range(16):
        trace, at = f"{number + 1:032x}", number * 10
        history = [text("user", f"message {earlier}") for earlier in range(number // 4 + 1)]
        spans = []
        for root, talk in [(1, number % 4), (4, (number + 1) % 2)][: 1 + (number % 5 == 0)]:
            named = agent(version=f"v{talk}", conversation=f"talk-{talk}")
            refund = "refund", {"reservation_id": talk // 2}
            spans += [
                span(root, 0, at + root, at + 9, named | {"shadowloop.case": "c"}, trace=trace),
                span(root + 1, root, at + root, at + 6, chat(history, asks(*refund)), trace=trace),
                span(root + 2, root, at + 6, at + 7, tool(*refund, "ok", "call_1"), trace=trace),
            ]
        facts += read_json(otlp.request(*spans)).facts()
    for number in range(3):
        said = f"hello {number}"
        heard = {"openinference.span.kind": "LLM", "llm.output_messages.0.message.content": said}
        echo = span(1, 0, 1, 2, chat(reply=text("assistant", said)), trace=f"e{number}" * 16)
        framework = otlp.request(span(1, 0, 0, 3, heard, trace=f"f{number}" * 16))
        scope = {"name": "openinference.instrumentation.langchain"}
        framework["resourceSpans"][0]["scopeSpans"][0]["scope"] = scope
        facts += [*read_json(otlp.request(echo)).facts(), *read_json(framework).facts()]
    return facts


@pytest.mark.parametrize(("seed", "size", "cache_bytes"), [(1, 99, 0), (2, 13, 0), (3, 17, 2**30)])
def test_conversations_are_whole_though_every_guess_is_wrong(
    cluster, workspace, monkeypatch, seed, size, cache_bytes
):
    monkeypatch.setattr(worker, "_MAX_SHARE_BYTES", 1)
    monkeypatch.setattr(assembler, "_CACHE_BYTES", cache_bytes)
    facts = [fact._replace(group=fact.trace_id) for fact in tangled_facts()]
    random.Random(seed).shuffle(facts)
    with Assembler(on(cluster.address, workspace)) as working:
        for first in range(0, len(facts), size):
            workspace.commit(facts[first : first + size])
            step(working, workspace)

    assert assemblers(workspace) == pids(cluster)
    assert workspace.value("SELECT count(*) FROM runs") == 16 + 4 + 3
    assert workspace.value("SELECT count(*) FROM findings WHERE rule LIKE 'repeated_%'") > 0
    assert tables(workspace) == local_tables(workspace)


def test_a_rebuild_goes_in_batches_of_a_bounded_size(cluster, workspace, monkeypatch, caplog):
    workspace.commit(tangled_facts())
    expected = local_tables(workspace)
    monkeypatch.setattr(assembler, "_BATCH_BYTES", 15_000)
    with caplog.at_level(logging.INFO, "shadowloop"):
        rebuild(on(cluster.address, workspace))

    assert caplog.text.count("facts read") >= 3
    assert tables(workspace) == expected


def test_what_is_erased_does_not_come_back_from_the_coordinators_cache(cluster, workspace):
    def said(number, words):
        named = agent(conversation="private")
        return [span(1, 0, 0, 9, named), span(number, 1, 1, 2, tool("note", {"text": words}))]

    with Assembler(on(cluster.address, workspace)) as working, ThreadPoolExecutor(1) as pool:
        workspace.add_spans(*said(2, "a secret"))
        workspace.commit(tangled_facts())
        step(working, workspace)
        assert "a secret" in str(tables(workspace))
        erasing = pool.submit(erase, workspace.warehouse, conversations=["private"])
        eventually(lambda: step(working, workspace) or erasing.done())
        assert erasing.result().traces
        assert otlp.TRACE not in working._raw_cache
        late = read_json(otlp.request(*said(3, "a secret"))).facts()
        other = "cd" * 16
        workspace.commit([fact._replace(trace_id=other, group=other) for fact in late])
        step(working, workspace)

    assert "a secret" not in str(tables(workspace))


def rebuild_while(mishap, warehouse, workspace):
    """`mishap` is given the id of a process that is in the middle of its share."""
    (workspace.folder / "trap").touch()
    with ThreadPoolExecutor(1) as pool:
        rebuilding = pool.submit(rebuild, warehouse)
        [caught] = eventually(lambda: list(workspace.folder.glob("caught-*")))
        try:
            mishap(int(caught.name.removeprefix("caught-")))
            rebuilding.result(timeout=120)
        finally:
            caught.unlink()


def test_without_the_scheduler_it_goes_on_here_and_then_returns(
    cluster, workspace, monkeypatch, caplog
):
    early, middle, late = (tangled_facts()[start::3] for start in range(3))
    workspace.commit(early)
    monkeypatch.setattr(executor, "_RETRY_S", 5.0)
    with Relay(int(cluster.address.rpartition(":")[2])) as relay:
        warehouse = on(f"tcp://{relay.address}", workspace)
        rebuild_while(lambda _: relay.cut(), warehouse, workspace)
        assert "Assembly goes on in this process" in caplog.text
        assert os.getpid() in assemblers(workspace)
        assert tables(workspace) == local_tables(workspace)

        with Assembler(warehouse) as working, caplog.at_level(logging.INFO, "shadowloop"):
            workspace.commit(middle)
            step(working, workspace)
            relay.restore()
            eventually(assembler.cluster_at(warehouse.cluster).is_ready)
            assemblers(workspace)
            workspace.commit(late)
            step(working, workspace)

    assert f"assembling on the Dask cluster at {warehouse.cluster} again" in caplog.text
    assert assemblers(workspace) <= pids(cluster)
    assert tables(workspace) == local_tables(workspace)


def test_a_worker_with_other_checks_is_refused(cluster, workspace):
    (workspace.folder / "checks.py").write_text(CHECKS.replace("30", "31"))
    with pytest.raises(ClusterError, match=r"on worker tcp://.* an assertion is not the same"):
        check_cluster(on(cluster.address, workspace))


def test_a_worker_of_another_version_is_refused(cluster, workspace, caplog):
    other = shutil.copytree(Path(sl.__file__).parent, workspace.folder / "other" / "shadowloop")
    (other / "rules" / "newer.py").write_text("RULE = 1\n")
    cluster.add_workers("other", env={**os.environ, "PYTHONPATH": str(other.parent)})
    try:
        file = workspace.write({"agent": "a", "messages": [{"role": "user", "content": "hi"}]})
        done = shadowloop(
            "import", file, "--cluster", cluster.address, *workspace.options, status=2
        )
    finally:
        cluster.kill(cluster.workers.pop("other"))

    assert "is refused: worker tcp://127.0.0.1:" in done.stderr
    assert "has shadowloop" in done.stderr and "install shadowloop" in done.stderr
    assert not FactReader(workspace.store).watermarks()


def test_a_worker_that_is_killed_in_mid_task_loses_nothing(cluster, workspace, airline, caplog):
    """It leaves one worker, so it is the last to use the cluster."""
    import_files(workspace.store, [workspace.write(*airline)])
    expected, report = local_tables(workspace), report_of(workspace)
    assemblers(workspace)
    both = pids(cluster)
    by_pid = {process.pid: process for process in cluster.workers.values()}

    rebuild_while(lambda pid: cluster.kill(by_pid[pid]), on(cluster.address, workspace), workspace)

    assert len(both) == 2 and len(pids(cluster)) == 1
    assert assemblers(workspace) == both
    assert "in this process" not in caplog.text
    assert tables(workspace) == expected
    assert report_of(workspace) == report


@pytest.mark.parametrize("address", ["tcp://127.0.0.1:{}", "ftp://127.0.0.1:{}", "127.0.0.1:port"])
def test_an_address_without_a_scheduler_is_a_clear_error(workspace, monkeypatch, address):
    monkeypatch.setattr(executor, "_REPLY_S", 0.3)
    address = address.format(free_port())
    with pytest.raises(ClusterError, match=f"the Dask cluster at {address} cannot be reached"):
        check_cluster(on(address, workspace))


def test_tls_without_certificates_is_a_clear_error(workspace):
    address = f"tls://127.0.0.1:{free_port()}"
    done = shadowloop("assemble", "--cluster", address, *workspace.options, status=2)

    assert "DASK_DISTRIBUTED__COMM__TLS__" in done.stderr


def test_a_missing_extra_is_named(workspace, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(InputError, match=r"pip install 'shadowloop\[dask\]'"):
        check_cluster(on(f"tcp://127.0.0.1:{free_port()}", workspace))


@settings(max_examples=example_count(40))
@given(
    st.dictionaries(st.text("abcdef", max_size=2), st.sets(st.sampled_from("uvwxyz"), max_size=2)),
    st.integers(1, 4),
)
def test_dealing_parts_no_traces_that_share_a_key(keys, threads):
    dealt = worker.partition(list(worker.connected_traces(keys)), lambda traces: 2**30, threads)
    shares = [[trace for traces in share for trace in traces] for share in dealt]

    assert sorted(trace for share in shares for trace in share) == sorted(keys)
    held = [set().union(*(keys[trace] for trace in share)) for share in shares]
    assert sum(map(len, held)) == len(set().union(*held))
    assert all([trace] in shares for trace, own in keys.items() if not own)
