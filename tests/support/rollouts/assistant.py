"""The public runs of eight models on one assistant's tasks, with any of them as the reference."""

import random
from collections import Counter

from shadowloop.server.gate.results import GateTarget
from tests.support.playback import read_transcripts
from tests.support.rollouts.rollout import readings_so_far


def read_runs(data):
    """Return the runs with their tasks in a random order, since the file groups them by topic."""
    runs = read_transcripts(data / "assistant" / "runs.jsonl.gz")
    return sorted(runs, key=lambda run: random.Random(run["case"]).random())


def tasks_solved(runs):
    return Counter(run["version"] for run in runs if run["success"])


def without_labels(runs):
    return [run | {"success": None} for run in runs]


def repeated(runs, times):
    """Return the runs again and again, each time as new cases."""
    return [run | {"case": f"{run['case']}-{lap}"} for lap in range(times) for run in runs]


def set_reference(workspace, data, reference):
    lines = (data / "assistant" / "shadowloop.toml").read_text().splitlines()
    others = (line for line in lines if not line.startswith("reference"))
    workspace.configure("\n".join([*others, f'reference = "{reference}"']))


def readings_of(workspace, candidate):
    return readings_so_far(workspace.warehouse, GateTarget(agent="assistant", candidate=candidate))
