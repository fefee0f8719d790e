import subprocess
import sys

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import shadowloop as sl
from shadowloop.testing import Recording
from tests.support.chats import calls, says, usage
from tests.support.loops import loop, scripted

TOOLS = {name: sl.tool(lambda **_: "ok", name=name) for name in ("search", "pay")}


def play(*answers, name="support"):
    return sl.agent(lambda: loop(scripted(*answers, says("done")), TOOLS), name=name)()


def test_a_run_is_read_back_in_order(sl_recording):
    play(calls(("search", {"id": 7}), ("pay", {"usd": 2.5}), usage=usage(120, 9)))

    run = sl_recording.run
    assert (run.agent, run.status, run.steps, run.peak_context_tokens) == ("support", "ok", 2, 120)
    assert [step.finish_reason for step in sl_recording.steps] == ["tool_calls", "stop"]
    assert [(call.step, call.tool, call.arguments) for call in sl_recording.tool_calls] == [
        (1, "search", {"id": 7}),
        (1, "pay", {"usd": 2.5}),
    ]
    assert sl_recording.findings == []


def test_each_reading_holds_the_runs_so_far(sl_recording):
    assert sl_recording.runs == sl_recording.tool_calls == []
    play(name="b")
    assert sl_recording.run.agent == "b"
    play(*[calls(("search", {}))] * 5, name="a")

    assert [run.agent for run in sl_recording.runs] == ["b", "a"]
    assert [(finding.step, finding.rule) for finding in sl_recording.findings] == [
        (5, "repeated_call")
    ]
    assert sl_recording.sql("SELECT count(*) AS n FROM steps")[0].n == 1 + 6
    with pytest.raises(AssertionError, match="2 were recorded"):
        _ = sl_recording.run


def test_a_configuration_judges_what_was_recorded(sl_recording, tmp_path):
    play(calls(("search", {})))
    assert sl_recording.tool_calls[0].effect == "write"

    (tmp_path / "own.toml").write_text('[agents.support]\nread_tools = ["search"]')
    sl_recording.use_config("own.toml")
    assert sl_recording.tool_calls[0].effect == "read"


def test_the_applications_exporter_gets_nothing_until_afterwards(recording, tmp_path):
    with Recording(tmp_path / "scratch"):
        play(name="tested")
    play(name="live")
    assert recording.rows("SELECT agent FROM runs") == [("live",)]


def test_a_recording_that_lost_its_spans_does_not_pass_for_empty(sl_recording):
    provider = TracerProvider(shutdown_on_exit=False)
    sl.configure(tracer_provider=provider, exporter=InMemorySpanExporter())
    with pytest.raises(sl.ShadowloopError, match="Call it earlier"):
        _ = sl_recording.findings


USERS_TESTS = """
import sys

def test_nothing_heavy_is_loaded_yet():
    assert "shadowloop.testing.plugin" in sys.modules
    assert not {"duckdb", "pandas", "pyarrow", "pydantic", "genai_prices"} & sys.modules.keys()

def test_the_fixture_needs_no_conftest(sl_recording):
    import shadowloop as sl
    sl.agent(lambda: None, name="mine")()
    assert sl_recording.run.agent == "mine"
"""


def test_another_project_gets_the_fixture_by_installing_alone(tmp_path):
    (tmp_path / "test_mine.py").write_text(USERS_TESTS)
    command = [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path / 'temp'}"]
    # Other projects' plugins load pydantic themselves.
    command += [f"-pno:{name}" for name in ("langsmith_plugin", "logfire", "pytest_logfire")]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "2 passed" in done.stdout, done.stdout + done.stderr
