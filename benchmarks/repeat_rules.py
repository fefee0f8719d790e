"""The default repeated-call rule beside Gemini CLI's and some others, on labelled transcripts.

Fix a rule and its limits before running it here: one that is tuned to a few hundred runs says
nothing about the next ones.
"""

import argparse
import itertools
import json
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from shadowloop.assembly.ledger import Ledger
from shadowloop.ingest.config_file import load_config
from shadowloop.records.formats import chat
from shadowloop.records.limits import Limits
from shadowloop.rules.arguments import canonical_arguments, matches
from shadowloop.rules.breakers import Watch
from shadowloop.rules.effects import has_failed
from tests.support.playback import read_transcripts


class Call(NamedTuple):
    step: int
    turn: int
    tool: str
    arguments: str
    failed: bool
    reads: bool

    @property
    def key(self):
        return self.tool, self.arguments


# Each rule gives the index of the call at which it stops a run, or None.


def default(calls):
    watch = Watch(Limits())
    for index, call in enumerate(calls):
        if watch.tool_chosen(call.step, call.tool, call.arguments):
            return index
    return None


def gemini_cli(calls, times=5):
    """One call, or a cycle of up to five, five times running."""
    keys = [call.key for call in calls]
    for end in range(1, len(keys) + 1):
        for length in range(1, min(5, end // times) + 1):
            if keys[end - length * times : end] == keys[end - length : end] * times:
                return end - 1
    return None


def nothing_new(calls):
    """One call five times, in any order, since the agent last tried something new."""
    tried, since = set(), Counter()
    for index, call in enumerate(calls):
        if call.key not in tried:
            tried.add(call.key)
            since.clear()
        since[call.key] += 1
        if since[call.key] == 5:
            return index
    return None


def nothing_new_in_a_turn(calls):
    """The same, for a user who may ask for the same few things all through a conversation."""
    earlier = 0
    for _, group in itertools.groupby(calls, key=lambda call: call.turn):
        turn = list(group)
        if (index := nothing_new(turn)) is not None:
            return earlier + index
        earlier += len(turn)
    return None


def hopeless_retry(calls):
    """A fourth try of a call that failed three times, with no write since that could mend it."""
    failures = Counter()
    for index, call in enumerate(calls):
        if failures[call.key] == 3:
            return index
        if call.failed:
            failures[call.key] += 1
        elif call.reads:
            del failures[call.key]
        else:
            failures.clear()
    return None


RULES = {
    "Gemini CLI's": [gemini_cli],
    "default": [default],
    "default, or nothing new": [default, nothing_new],
    "the same, within a turn": [default, nothing_new_in_a_turn],
    "default, or a hopeless retry": [default, hopeless_retry],
}


def read_calls(transcript, agent):
    ledger = Ledger()
    messages = [chat.read_message(entry) for entry in transcript["messages"]]
    turns = list(itertools.accumulate(message.opens_turn for message in messages))
    for position, message in enumerate(messages):
        for result in message.results:
            ledger.answered(result)
        for request in message.requests:
            ledger.requested(position, request)
    return [
        Call(
            call.step,
            turns[call.step],
            call.tool,
            canonical_arguments(call.tool, call.arguments),
            failed=bool(has_failed(call, agent)),
            reads=matches(call.tool, agent.read_tools),
        )
        for call in ledger.calls()
    ]


def score(rules, runs):
    """`runs` are pairs of a success label and calls. No call of the tripping step is made."""
    totals = Counter()
    for success, calls in runs:
        stops = [index for rule in rules if (index := rule(calls)) is not None]
        if not stops:
            continue
        totals["runaways"] += is_runaway(calls)
        if success:
            totals["successful"] += 1
        else:
            saved = sum(call.step >= calls[min(stops)].step for call in calls)
            totals["unlabelled" if success is None else "failed"] += saved
    return totals


def is_runaway(calls):
    return gemini_cli(calls, times=8) is not None


def read_runs(folder):
    config = load_config(folder / "shadowloop.toml")
    names = json.loads((folder / "expected.json").read_text())["files"]
    return [
        (transcript.get("success"), read_calls(transcript, config.agent(transcript["agent"])))
        for name in names
        for transcript in read_transcripts(folder / name)
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.repeat_rules")
    parser.add_argument("folder", type=Path, help="with expected.json and shadowloop.toml")
    runs = read_runs(parser.parse_args().folder)
    successes = sum(success is True for success, _ in runs)
    runaways = sum(is_runaway(calls) for _, calls in runs)
    print(f"{len(runs)} runs, {successes} successful, {runaways} runaways")
    row = "{:<30}{:>17}{:>20}{:>23}{:>15}".format
    print(row("rule", "runaways caught", "successful stopped", "calls saved: failed", "unlabelled"))
    for name, rules in RULES.items():
        totals = score(rules, runs)
        columns = ("runaways", "successful", "failed", "unlabelled")
        print(row(name, *(totals[column] for column in columns)))
