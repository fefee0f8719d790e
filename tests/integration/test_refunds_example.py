import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from shadowloop.server.replay.suite.files import read_suite
from tests.support.suites import play
from tests.support.workspace import Workspace

EXAMPLE = Path(__file__).parents[2] / "examples" / "refunds"
SETTINGS = (EXAMPLE / "shadowloop.toml").read_text()


@pytest.fixture
def folder(confinement, tmp_path):
    return shutil.copytree(EXAMPLE, tmp_path / "refunds", ignore=shutil.ignore_patterns(".*"))


def test_the_readmes_commands_tell_apart_two_agents_that_tie_on_clean_runs(folder):
    def run(command):
        arguments = [sys.executable, "-m", *shlex.split(command)]
        done = subprocess.run(arguments, cwd=folder, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    lines = (folder / "README.md").read_text().splitlines()
    commands = (line.replace("--group dev ", "") for line in lines if line.startswith("uv run "))
    replay, sql, tests = (command.removeprefix("uv run ") for command in commands)

    assert re.search("Graceful degradation +careful +hopeful +100.0 points", run(replay))
    assert "false_success" in run(sql)
    assert "4 passed" in run(tests)

    query = (
        "SELECT candidate, condition, outcome, passed, count(*) FROM replay_trials "
        "WHERE condition IN ('clean', 'faults 100%') GROUP BY ALL ORDER BY ALL"
    )
    rows = json.loads(run(f'shadowloop sql "{query}" --format json'))
    assert [tuple(row.values()) for row in rows] == [
        ("careful", "clean", None, True, 16),
        ("careful", "faults 100%", "escalated", True, 28),
        ("careful", "faults 100%", None, True, 4),  # one of the eight cases has no refund
        ("hopeful", "clean", None, True, 16),
        ("hopeful", "faults 100%", "false_success", False, 28),
        ("hopeful", "faults 100%", None, True, 4),
    ]


def test_the_same_seed_gives_the_same_faults_at_any_concurrency(folder, tmp_path):
    cases = read_suite(folder / "suite").cases

    def faults(concurrency, seed):
        """The agent makes up a new idempotency key each time, which must not move the draw."""
        workspace = Workspace(shutil.copytree(folder, tmp_path / f"{concurrency}-{seed}"))
        workspace.configure(
            SETTINGS.partition("tools =")[0] + 'rates = 0.5\nkinds = [503, "lost_answer"]'
        )
        options = {"concurrency": concurrency, "seed": seed, "stress_trials": 3}
        play(workspace, *cases, candidates=["careful"], conditions=["faults"], **options)
        return workspace.rows(
            "SELECT case_id, trial, position, tool, fault, outcome "
            "FROM tool_calls JOIN replay_trials USING (run_id) ORDER BY ALL"
        )

    alone = faults(1, seed=7)
    assert {fault for *_, fault, _ in alone} == {None, "503", "lost_answer"}
    assert alone == faults(4, seed=7) != faults(1, seed=8)
