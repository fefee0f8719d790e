"""How often the comparison that needs no model agrees with the labels of public data."""

import argparse
import itertools
from collections import defaultdict
from pathlib import Path

from benchmarks.figures import HEADING, Figure
from benchmarks.repeat_rules import read_run
from shadowloop.rules.comparison.arguments import canonical_arguments
from shadowloop.rules.comparison.calls import Call, compare
from shadowloop.server.checks.effects import configured_effect, has_failed
from shadowloop.server.comparison.decisions import compare_texts
from shadowloop.server.config.file import load_config
from tests.support.playback import read_transcripts


def reply_figures(folder):
    """Return the figures for pairs of texts, labelled by whether the meaning was kept."""
    verdicts = defaultdict(list)
    for pair in read_transcripts(folder / "replies" / "pairs.jsonl.gz"):
        verdicts[pair["same"]].append(compare_texts(pair["a"], pair["b"]).differs)
    changed, others = verdicts[False], verdicts[True]
    return [
        _share("changed texts, different", changed, True, at_least=30),
        _share("changed texts, the same", changed, False, at_most=1),
        _share("other texts, different", others, True, at_most=5),
    ]


def write_figures(folder):
    """Return the figures for each pair of runs of one task in which either run wrote."""
    config = load_config(folder / "assistant" / "shadowloop.toml")
    runs_by_case = defaultdict(list)
    for run in read_transcripts(folder / "assistant" / "runs.jsonl.gz"):
        agent = config.agent(run["agent"])
        made = [
            Call(call.tool, canonical_arguments(call.tool, call.arguments))
            for call in read_run(run).calls
            if configured_effect(call.tool, agent) != "read" and not has_failed(call, agent)
        ]
        runs_by_case[run["case"]].append((run["success"], sorted(made)))

    firm, exact = defaultdict(list), defaultdict(list)
    for runs in runs_by_case.values():
        for (one_solved, one), (other_solved, other) in itertools.combinations(runs, 2):
            if one or other:
                firm[one_solved + other_solved].append(compare(one, other).kind != "same")
                exact[one_solved + other_solved].append(one != other)
    return [
        _share("pairs of correct runs, different", firm[2], True, at_most=30),
        _share("pairs of correct runs, unequal", exact[2], True),
        _share("pairs with one correct run, different", firm[1], True, at_least=90),
        _share("pairs with one correct run, unequal", exact[1], True),
    ]


def _share(label, verdicts, verdict, **target):
    percent = 100 * verdicts.count(verdict) / len(verdicts)
    return Figure(f"{len(verdicts):,} {label}, %", percent, **target)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.comparison", description=__doc__)
    parser.add_argument("folder", type=Path, help="with replies/ and assistant/")
    folder = parser.parse_args().folder
    print(HEADING, *reply_figures(folder), *write_figures(folder), sep="\n")
