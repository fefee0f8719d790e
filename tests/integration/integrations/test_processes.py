"""Attached agents in processes of their own, with a global tracer provider and a real collector."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from shadowloop.server.app.serve import run_server
from tests.integration.integrations.drivers import ANSWER, DRIVERS, support

ROOT = Path(__file__).parents[3]
CALLS = "SELECT agent, step, tool, effect FROM tool_calls JOIN runs USING (run_id) ORDER BY step"
EXPECTED_CALLS = [("support", 1, "get_order", "read"), ("support", 2, "refund", "write")]


@pytest.fixture
def python(workspace, models):
    def python(*arguments):
        models.answer = support
        with run_server(workspace.warehouse, 0) as url:
            addresses = {
                "OPENAI_BASE_URL": models.url,
                "OPENAI_API_KEY": "none",
                "OTEL_EXPORTER_OTLP_ENDPOINT": url,
            }
            command = [sys.executable, *arguments]
            return subprocess.check_output(
                command, env=os.environ | addresses, cwd=ROOT, text=True, timeout=120
            )

    return python


@pytest.mark.parametrize("framework", DRIVERS)
def test_the_example_answers_and_is_recorded(python, workspace, framework):
    assert python(f"examples/{framework}_agent.py").strip() == ANSWER

    assert workspace.rows(CALLS) == EXPECTED_CALLS
    assert workspace.rows("SELECT status, steps FROM runs WHERE version = 'v1'") == [("ok", 3)]


@pytest.mark.parametrize("framework", DRIVERS)
def test_the_frameworks_own_instrumentation_adds_nothing(python, workspace, framework):
    assert (
        python("-m", "tests.integration.integrations.instrumented_agent", framework).strip()
        == ANSWER
    )

    assert workspace.rows(
        "SELECT agent, status, steps, tool_calls, input_tokens, output_tokens FROM runs"
    ) == [("support", "ok", 3, 2, 450, 35)]
    assert workspace.rows(CALLS) == EXPECTED_CALLS
