"""Both wheels, installed with pip outside the checkout, with no development packages."""

import asyncio
import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from shadowloop.sandbox.workers import SubprocessRunner
from shadowloop.server.candidates.turns import turn_request_for
from shadowloop.server.config.candidates import Candidate
from shadowloop.server.config.root import Config
from tests.support.processes import sql

ROOT = Path(__file__).parents[4]
UV = os.environ.get("UV", "uv")

AGENT = """
import shadowloop as sl

@sl.tool(effect="read")
def find(order):
    return "sent"

@sl.model
def ask(model, messages):
    return {"role": "assistant", "content": "It is on its way."}

@sl.agent(breaker=sl.Breaker(max_steps=2, max_cost_usd=1))
def support(steps):
    for step in range(steps):
        ask("gpt-4o", [{"role": "user", "content": f"Where is order {step}?"}])

def entry(turn):
    support(1)
    return "It is on its way."

app = sl.shadow_app(entry)
"""

USES_THE_SDK = """
import asyncio, http.server, importlib, pkgutil, sys, threading
import shadowloop as sl, agent

class Collector(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response(200)
        self.end_headers()

server = http.server.HTTPServer(("127.0.0.1", 0), Collector)
threading.Thread(target=server.serve_forever, daemon=True).start()
sl.configure(endpoint=f"http://127.0.0.1:{server.server_port}", privacy=sl.Privacy(patterns={"id": "A[0-9]"}))
try:
    agent.support(3)
except sl.BreakerTripped:
    print("tripped")
print(sl.flush(), sl.stats().errors)

async def get_handshake():
    async def receive():
        return {"type": "http.request", "body": b""}
    async def send(message):
        sys.stdout.write(message.get("body", b"").decode())
    await agent.app({"type": "http", "method": "GET", "path": "/", "headers": []}, receive, send)
asyncio.run(get_handshake())
print()

needs_more = set()
for module in pkgutil.walk_packages(sl.__path__, "shadowloop."):
    if module.name.split(".")[1] not in ("__main__", "testing") and module.name.count(".") < (3 if "integrations" in module.name else 9):
        try:
            importlib.import_module(module.name)
        except ImportError as error:
            needs_more.add(error.name)
print(*sorted(needs_more))

sl.configure(kafka="127.0.0.1:%d" % server.server_port)
sl.open()
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def install(tmp_path_factory):
    """Return a function that installs a project in a new environment, and returns its packages."""
    tools = tmp_path_factory.mktemp("pip")
    pins = tools / "pins.txt"
    run(UV, "venv", "--seed", "--python", sys.executable, tools / "env")
    run(UV, "export", "--frozen", "--no-emit-project", "--no-hashes", "-o", pins, cwd=ROOT)

    def install(project, folder):
        run(UV, "venv", "--python", sys.executable, folder)
        if project == ROOT:  # pip would take a minute to unpack the server's dependencies.
            run(UV, "pip", "install", "--python", folder, "-r", pins)
        pip = tools / "env/bin/pip", "--python", folder / "bin/python"
        run(*pip, "install", "--no-compile", "-c", pins, project)
        return next(folder.glob("lib/*/site-packages"))

    return install


def files_in(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder) for file in files if "__pycache__" not in file.parts}


def test_the_full_wheel_needs_all_that_the_sdk_needs_and_has_its_version():
    full, sdk = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, ROOT / "sdk")
    )

    needed = set(sdk["dependencies"]).union(*sdk["optional-dependencies"].values())
    assert needed <= set(full["dependencies"])
    assert (sdk["version"], sdk["requires-python"]) == (full["version"], full["requires-python"])


def test_the_sdk_alone_records_an_agent_and_runs_a_candidate(tmp_path, install, confinement):
    packages = install(ROOT / "sdk", tmp_path / "thin")
    python = tmp_path / "thin/bin/python"
    sources = files_in(ROOT / "src/shadowloop")
    assert files_in(packages / "shadowloop") == {f for f in sources if f.parts[0] != "server"}
    assert sum((packages / file).stat().st_size for file in files_in(packages)) < 30e6
    assert not (packages / "openai").exists()
    (tmp_path / "agent.py").write_text(AGENT)

    done = subprocess.run([python, "-c", USES_THE_SDK], capture_output=True, text=True)
    tripped, flushed, handshake, missing = done.stdout.splitlines()
    assert (tripped, flushed, missing) == ("tripped", "True 0", "grpc kafka"), done.stderr
    assert json.loads(handshake)["error"] is None
    assert "install shadowloop-sdk[kafka]" in done.stderr
    assert "sl.open needs the full shadowloop package" in done.stderr

    done = subprocess.run([python, "-m", "shadowloop"], capture_output=True, text=True)
    assert done.returncode == 2 and "needs the full shadowloop package" in done.stderr

    config = Config()
    candidate = Candidate(entry="agent:entry", python="thin").model_copy(
        update={"folder": tmp_path}
    )
    turn = {"history": [], "message": "Hi.", "context": None, "instructions": None}
    request = turn_request_for(
        candidate, config.agent("support"), config, (), recorded=[], live_ids=[], effects={}, **turn
    )

    async def run_turn():
        runner = SubprocessRunner(candidate)
        try:
            return await runner.play(request)
        finally:
            await runner.close()

    assert [step.text for step in asyncio.run(run_turn()).play.steps] == ["It is on its way."]


def test_the_demo_runs_from_the_full_wheel(tmp_path, install, confinement):
    packages = install(ROOT, tmp_path / "fresh")
    assert files_in(packages / "shadowloop") == files_in(ROOT / "src/shadowloop")

    doctor = [tmp_path / "fresh/bin/shadowloop", "doctor"]
    done = subprocess.run(doctor, capture_output=True, text=True)
    assert done.stdout == "Run mode can be confined here.\n" and "no store" in done.stderr

    # Settings that would silence a user's own agent must not silence the demo's.
    printed = run(
        tmp_path / "fresh/bin/shadowloop",
        "demo",
        "--html",
        "demo.html",
        env=os.environ | {"OTEL_SDK_DISABLED": "true"},
    )

    assert "promote: scripted-mini" in printed
    assert "reject: scripted-nano" in printed
    assert "reject: short-prompt" in printed
    page = (tmp_path / "demo.html").read_text()
    assert "models and customers are scripted" in page
    assert "clearly above the noise floor" in page
    [steps] = sql(
        ".shadowloop",
        "SELECT sum(steps) FILTER (source = 'live') AS live, sum(steps) FILTER (mode = 'step' AND version <> 'scripted-nano') AS shadow FROM runs",
    )
    assert steps["shadow"] == 2 * steps["live"] > 0
    assert sql(
        ".shadowloop",
        "SELECT DISTINCT status, rule, success FROM runs JOIN findings USING (run_id) WHERE source = 'live' ORDER BY rule",
    ) == [
        {"status": "ok", "rule": "false_success", "success": False},
        {"status": "tripped", "rule": "repeated_call", "success": False},
    ]
