"""An agent in another language, with that language's own OpenTelemetry SDK."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from filelock import FileLock

from shadowloop.server.shadowing.backfill import backfill
from tests.conftest import skip_without
from tests.support.chats import calls, says, usage
from tests.support.processes import Serve
from tests.support.workspace import NO_DEFAULTS

PROJECT = Path(__file__).parents[3] / "support" / "javascript"


@pytest.fixture(scope="module")
def node_modules():
    """The locked packages, installed once outside the checkout."""
    if not (shutil.which("node") and shutil.which("npm")):
        skip_without("node and npm")
    digest = hashlib.sha256((PROJECT / "package-lock.json").read_bytes()).hexdigest()[:12]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "shadowloop-ci" / f"javascript-{digest}"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "installed").exists():
            for name in ("package.json", "package-lock.json"):
                shutil.copy(PROJECT / name, folder)
            command = ["npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund"]
            subprocess.run(command, cwd=folder, check=True, timeout=600)
            (folder / "installed").touch()
    return folder / "node_modules"


def test_a_javascript_agent_gives_a_run_that_can_be_shadowed(workspace, models, node_modules):
    def answer(body):
        if body["messages"][1:]:
            return says("It has shipped.", usage=usage(150, 5))
        return calls(("get_order", {"order_id": "A17"}), usage=usage(100, 10))

    models.answer = answer
    with Serve(workspace.store.root) as serve:
        settings = {
            "NODE_PATH": str(node_modules),
            "OPENAI_BASE_URL": models.url,
            "OTEL_EXPORTER_OTLP_ENDPOINT": serve.url,
        }
        subprocess.run(
            ["node", PROJECT / "agent.js"], env=os.environ | settings, check=True, timeout=120
        )

    assert workspace.rows(
        "SELECT agent, version, complete, steps, input_tokens, output_tokens FROM runs"
    ) == [("support", "v1", True, 2, 250, 15)]
    assert workspace.rows(
        "SELECT step, tool, arguments->>'order_id', result, failed FROM tool_calls"
    ) == [(1, "get_order", "A17", "A17 has shipped", False)]

    workspace.configure(
        NO_DEFAULTS
        + f'[agents.support.candidates.mini]\nmodel = "m"\nbase_url = "{models.url}"\nconcurrency = 1'
    )
    backfill(workspace.warehouse, "support", "mini")
    live, mirrored = models.requests[:2], models.requests[2:]
    assert mirrored == [request | {"model": "m", "store": False} for request in live]
