"""The default breaker beside Gemini CLI's rule for loops, on labelled transcripts.

Fix a rule and its limits before running it here: one that is tuned to a few hundred runs says
nothing about the next ones.
"""

import argparse
import json
from collections import Counter
from pathlib import Path

from shadowloop.formats import chat
from shadowloop.records.limits import Limits
from shadowloop.records.messages import PromptView
from shadowloop.records.runs import Run, Step
from shadowloop.rules.breakers.monitor import BreakerState, find_trips
from shadowloop.rules.comparison.arguments import canonical_arguments
from shadowloop.server.normalize.steps import ToolCallMatcher
from tests.support.playback import read_transcripts

# Each rule gives the step at which it stops a run, or None.


def default(run):
    findings, _ = find_trips(run, Limits(), BreakerState())
    return min((finding.step for finding in findings if not finding.is_warning), default=None)


def gemini_cli(run, times=5):
    """One call, or a cycle of up to five, five times running."""
    keys = [(call.tool, canonical_arguments(call.tool, call.arguments)) for call in run.calls]
    for end in range(1, len(keys) + 1):
        for length in range(1, min(5, end // times) + 1):
            if keys[end - length * times : end] == keys[end - length : end] * times:
                return run.calls[end - 1].step
    return None


RULES = {"Gemini CLI's": gemini_cli, "default": default}


def read_run(transcript):
    ledger, steps = ToolCallMatcher(), []
    messages = [chat.parse_message(entry) for entry in transcript["messages"]]
    for place, message in enumerate(messages):
        for result in message.results:
            ledger.answered(result)
        if message.role == "assistant":
            prompt_view = PromptView((), messages, place, None)
            steps.append(Step(len(steps) + 1, "", decision=message, prompt_view=prompt_view))
            for request in message.requests:
                ledger.requested(len(steps), request)
    success = transcript.get("success")
    return Run("", "", "", 0, success=success, steps=tuple(steps), calls=ledger.calls())


def score(rule, runs):
    """No call of the tripping step is made."""
    totals = Counter()
    for run in runs:
        if (stop := rule(run)) is None:
            continue
        totals["runaways"] += is_runaway(run)
        if run.success:
            totals["successful"] += 1
        else:
            saved = sum(call.step >= stop for call in run.calls)
            totals["unlabelled" if run.success is None else "failed"] += saved
    return totals


def is_runaway(run):
    return gemini_cli(run, times=8) is not None


def read_runs(folder):
    names = json.loads((folder / "expected.json").read_text())["files"]
    return [
        read_run(transcript) for name in names for transcript in read_transcripts(folder / name)
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.repeat_rules")
    parser.add_argument("folder", type=Path, help="with expected.json and the files that it names")
    runs = read_runs(parser.parse_args().folder)
    successes = sum(run.success is True for run in runs)
    print(f"{len(runs)} runs, {successes} successful, {sum(map(is_runaway, runs))} runaways")
    row = "{:<30}{:>17}{:>20}{:>23}{:>15}".format
    print(row("rule", "runaways caught", "successful stopped", "calls saved: failed", "unlabelled"))
    for name, rule in RULES.items():
        totals = score(rule, runs)
        columns = ("runaways", "successful", "failed", "unlabelled")
        print(row(name, *(totals[column] for column in columns)))
