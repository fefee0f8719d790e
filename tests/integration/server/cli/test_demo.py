"""`demo`, and what the other commands then say about its store."""

import json
import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import httpx
import pytest

import shadowloop as sl
from shadowloop.sandbox.process import why_unavailable
from shadowloop.server.cli.options import open_warehouse
from shadowloop.server.config.root import Config
from shadowloop.server.demo import play
from shadowloop.server.gate.query import read_gate
from tests.support.processes import COMMAND, Serve, eventually, shadowloop

AGENT = "demo-support"
VERDICTS = {"scripted-nano": "reject", "short-prompt": "reject", "scripted-mini": "promote"}
if why_unavailable():
    del VERDICTS["short-prompt"]

# None of this may apply to the demo's agent.
OWN_CONFIG = """
[prices]
"*" = {{ input = 1000, output = 1000 }}

[agents."*"]
gate = {{ promote_below = 0.001 }}
candidates.own = {{ model = "own", base_url = "{url}" }}
"""


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    """The demo's store, and all that it printed on a terminal of 80 columns."""
    folder = tmp_path_factory.mktemp("demo")
    terminal = {"COLUMNS": "80", "TTY_COMPATIBLE": "1"}
    done = subprocess.run(
        [*COMMAND, "demo", "--store", ".shadowloop"],
        cwd=folder,
        env=os.environ | terminal,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout
    return folder / ".shadowloop", re.sub(r"\x1b\[[\d;]*m", "", done.stdout)


def verdicts_in(printed):
    found = re.findall(r"^(promote|hold|reject): (\S+)$", printed, re.MULTILINE)
    return {candidate: verdict for verdict, candidate in found}


def test_it_fits_a_screen_and_ends_on_its_verdicts(played):
    _, printed = played

    assert sum(max(1, -(-len(line) // 80)) for line in printed.splitlines()) <= 50
    assert re.search(r"A breaker stopped \d+ runaway loops", printed)
    assert "success was claimed after refund had failed" in printed
    assert verdicts_in(printed) == VERDICTS
    last_paragraphs = printed.strip().split("\n\n")[-len(VERDICTS) :]
    assert verdicts_in("\n".join(last_paragraphs)) == VERDICTS


@pytest.mark.parametrize("has_own_config", [False, True])
def test_gate_report_serve_and_open_agree_with_it(played, has_own_config, models):
    store, printed = played
    words = " ".join(printed.split())
    if has_own_config:
        Path("shadowloop.toml").write_text(OWN_CONFIG.format(url=models.url))

    [report] = json.loads(shadowloop("report", "--json", "--store", store).stdout)["agents"]
    assert {row["candidate"]: row["verdict"] for row in report["verdicts"]} == VERDICTS
    costs = {row["version"]: row["cost_per_run_usd"] for row in report["versions"]}
    [live] = (row for row in report["versions"] if row["source"] == "live")
    assert live["cost_usd"] == pytest.approx(
        (2 * live["input_tokens"] + 8 * live["output_tokens"]) / 1e6
    )
    assert f"It made {live['runs']} runs at ${live['cost_per_run_usd']:.4f} each" in words
    assert f"at ${costs['scripted-mini']:.6f} each" in words
    runs = sl.open(store).runs()
    assert runs[runs.source == "live"].cost_usd.sum() == pytest.approx(live["cost_usd"])

    with Serve(store) as server:
        for reported in report["verdicts"]:
            name = reported["candidate"]
            gate = shadowloop(
                *("gate", "--agent", AGENT, "--candidate", name, "--json", "--store", store),
                status={"promote": 0, "reject": 1}[VERDICTS[name]],
            )
            served = httpx.get(
                f"{server.url}/gate", params={"agent": AGENT, "candidate": name}, timeout=60
            )
            assert served.json() == json.loads(gate.stdout)
            assert reported.items() <= served.json().items()
            assert reported["summary"] in words
        page = httpx.get(f"{server.url}/report", timeout=60).text
    assert f"${live['cost_usd']:.4f}" in page
    assert not models.requests


def test_its_verdicts_stand_a_week_later(played):
    warehouse, later_s = open_warehouse(str(played[0]), None), time.time() + 7 * 86400

    found = {name: read_gate(warehouse, AGENT, name, now_s=later_s).verdict for name in VERDICTS}

    assert found == VERDICTS


def test_a_second_demo_on_the_store_serves_the_same_verdicts(played, tmp_path):
    store, output = shutil.copytree(played[0], tmp_path / "store"), tmp_path / "output"
    command = [*COMMAND, "demo", "--serve", "--port", "0", "--store", store]

    with output.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as demo:
        try:
            eventually(lambda: demo.poll() or "Listening" in output.read_text(), 300)
            printed = output.read_text()
            assert verdicts_in(printed) == VERDICTS, printed
            url = re.search(r"Open (\S+)", printed)[1]
            for name, verdict in VERDICTS.items():
                names = {"agent": AGENT, "candidate": name}
                served = httpx.get(f"{url}/gate", params=names, timeout=60)
                assert served.json()["verdict"] == verdict
        finally:
            demo.terminate()

    assert demo.returncode == 0
    assert verdicts_in(shadowloop("report", "--store", store).stdout) == VERDICTS


def test_where_the_kernel_cannot_confine_it_is_in_step_mode_alone(monkeypatch):
    monkeypatch.setattr(play, "why_unavailable", lambda: "this is macOS")

    agent = play._configuration("http://127.0.0.1:1").agent(AGENT)

    assert [candidate.mode for candidate in (*agent.candidates.values(), *agent.control)] == [
        "step",
        "step",
    ]


def test_the_next_command_need_not_rebuild_its_tables(monkeypatch):
    monkeypatch.setattr(play, "why_unavailable", lambda: "this is macOS")

    assert play._configuration("http://127.0.0.1:1").judgement == Config().judgement
