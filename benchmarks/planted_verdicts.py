"""The gate's verdicts on planted candidates, and on all pairs of real models, as Markdown."""

import argparse
import logging
import re
from collections import Counter, defaultdict
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.rollouts import assistant
from tests.support.rollouts.rollout import first_verdict, roll_out
from tests.support.rollouts.scenarios import TESTED, WIDER
from tests.support.workspace import Workspace

MARGIN_TASKS = 5  # The gate's margin of 5 points, in whole tasks out of 97.
_BANDS = {
    "At least 15 fewer": -15,
    "5 to 14 fewer": -5,
    "Within 4": 4,
    "5 to 14 more": 14,
    "At least 15 more": 97,
}
_VERDICTS = ("promote", "hold", "reject")


def planted_table(scenarios):
    yield from _heading("candidate", "right verdict", "verdict", "conversations", "summary")
    wrong = 0
    for scenario in scenarios:
        with _workspace() as workspace:
            outcome = roll_out(scenario, workspace)
        result, fault = outcome.result, outcome.fault
        wrong += fault is not None
        verdict = f"**wrong: {fault}**" if fault else result.verdict
        size = str(result.conversations.settled)
        if scenario.reviews:
            size += f", {result.reviews.reviewed} reviewed"
        yield _row(scenario.name, scenario.right_verdicts, verdict, size, result.summary)
    yield f"\n{wrong} of {len(scenarios)} verdicts are wrong.\n"


def is_wrong(verdict, more_tasks):
    """A promotion is wrong past the margin, and a rejection of a model that solves no fewer."""
    return (
        more_tasks <= -MARGIN_TASKS
        if verdict == "promote"
        else verdict == "reject" and more_tasks >= 0
    )


def models_table(data):
    runs = assistant.read_runs(data)
    solved = assistant.tasks_solved(runs)
    yield from _heading(
        "labels", "tasks solved, against the reference", "promoted", "held", "rejected", "wrong"
    )
    for labels, shown in (("With", runs), ("Without", assistant.without_labels(runs))):
        counts = defaultdict(Counter)
        for reference, candidate, verdict in _verdicts(data, shown, solved):
            more_tasks = solved[candidate] - solved[reference]
            band = next(name for name, most in _BANDS.items() if more_tasks <= most)
            counts[band].update({verdict: 1, "wrong": is_wrong(verdict, more_tasks)})
        for band in _BANDS:
            yield _row(labels, band, *(counts[band][name] for name in (*_VERDICTS, "wrong")))


def _verdicts(data, runs, models):
    with _workspace() as workspace:
        workspace.add_transcripts(*runs)
        for reference in models:
            assistant.set_reference(workspace, data, reference)
            for candidate in models.keys() - {reference}:
                result = first_verdict(assistant.readings_of(workspace, candidate))
                yield reference, candidate, result.verdict


@contextmanager
def _workspace():
    with TemporaryDirectory() as folder:
        yield Workspace(Path(folder))


def _heading(*names):
    return _row(*names), _row(*["---"] * len(names))


def _row(*cells):
    return f"| {' | '.join(map(str, cells))} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.planted_verdicts", description=__doc__
    )
    parser.add_argument(
        "folder", type=Path, nargs="?", help="with assistant/; adds the real models"
    )
    parser.add_argument("--only", default="", help="a regular expression for the candidates' names")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    if chosen := [
        scenario for scenario in (*TESTED, *WIDER) if re.search(arguments.only, scenario.name)
    ]:
        for line in planted_table(chosen):
            print(line, flush=True)
    if arguments.folder:
        print(*models_table(arguments.folder), sep="\n")
