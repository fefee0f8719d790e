"""The figures on public runs, against ones worked out from the files in plain Python."""

import gzip
import json
import math
from collections import Counter

import pytest

from shadowloop.server.analytics.loops.query import read_loops
from shadowloop.server.ingest.importer import import_files
from tests.support.workspace import Workspace

FILES = ("airline-gpt-4o", "retail-gpt-4o-mini", "telecom-gpt-4.1", "telecom-fine-tune")


@pytest.fixture(scope="module")
def imported(data, tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("loops"))
    workspace.configure((data / "shadowloop.toml").read_text())
    import_files(workspace.store, [data / f"{name}.jsonl.gz" for name in FILES])
    every = read_loops(workspace.warehouse)
    return {f"{loops.agent}-{part.name}": part for loops in every for part in loops.slices}


def transcripts(data, name):
    with gzip.open(data / f"{name}.jsonl.gz") as lines:
        return [json.loads(line) for line in lines]


def replies(run):
    return [message for message in run["messages"] if message["role"] == "assistant"]


def turns(run):
    roles = [message["role"] for message in run["messages"]]
    while roles[-1] != "assistant":
        roles.pop()
    return roles.count("user")


def answered_calls(run):
    """Each call's step, tool, arguments and whether it failed."""
    made, waiting, step = [], [], 0
    for message in run["messages"]:
        if message["role"] == "assistant":
            step, waiting = step + 1, list(message.get("tool_calls") or ())
        elif message["role"] == "tool":
            call = next(call for call in waiting if call["id"] == message["tool_call_id"])
            waiting.remove(call)
            failed = (message["content"] or "").startswith("Error")
            made.append((step, call["function"]["name"], call["function"]["arguments"], failed))
    return made


@pytest.mark.parametrize("name", FILES)
def test_success_by_steps_and_turns_counts_every_run_once(imported, data, name):
    runs, part = transcripts(data, name), imported[name]
    for bands, depth in ((part.by_steps, lambda run: len(replies(run))), (part.by_turns, turns)):
        assert sum(band.success.total for band in bands) == len(runs)
        for band in bands:
            within = [run for run in runs if band.least <= depth(run) <= (band.most or math.inf)]
            assert band.success.total == len(within)
            assert band.success.hits == sum(run["success"] for run in within)


@pytest.mark.parametrize("name", FILES)
def test_the_reliability_is_the_best_on_a_fine_grid(imported, data, name):
    outcomes = Counter((len(replies(run)), run["success"]) for run in transcripts(data, name))

    def likelihood(r):
        return sum(n * math.log(r**k if ok else 1 - r**k) for (k, ok), n in outcomes.items())

    grid = {step / 10_000: likelihood(step / 10_000) for step in range(8_000, 10_000)}
    best = max(grid, key=grid.get)
    plausible = [r for r, value in grid.items() if 2 * (grid[best] - value) <= 3.8415]
    fit = imported[name].reliability
    assert fit.per_step == pytest.approx(best, abs=1e-4)
    if name.startswith("airline"):  # four trials of a case are worth less than four cases
        assert fit.high - fit.low > 1.2 * (plausible[-1] - plausible[0])
    else:
        assert (fit.low, fit.high) == pytest.approx((plausible[0], plausible[-1]), abs=2e-4)


@pytest.mark.parametrize("name", FILES)
def test_recovery_by_tool_is_that_of_the_transcripts(imported, data, name):
    errors, recovered, outcomes = Counter(), Counter(), []
    for run in transcripts(data, name):
        made = answered_calls(run)
        for step, tool, _, failed in made:
            errors[tool] += failed
            recovered[tool] += failed and any(
                later > step and same == tool and not again for later, same, _, again in made
            )
        if any(failed for *_, failed in made):
            outcomes.append(run["success"])

    part = imported[name]
    assert {row.tool: (row.recovered.hits, row.recovered.total) for row in part.by_tool} == {
        tool: (recovered[tool], count) for tool, count in errors.items() if count
    }
    after = part.recovery.success_after_error
    assert (after.hits, after.total) == (sum(outcomes), len(outcomes))
    assert part.recovery.recovered.total == errors.total()
    assert part.success_without_error.total == part.tasks - len(outcomes)


def test_retries_are_the_calls_that_follow_a_tools_error(imported, data):
    retries = 0
    for run in transcripts(data, "airline-gpt-4o"):  # a call a step
        last_failed = {}
        for _, tool, arguments, failed in answered_calls(run):
            retries += bool(last_failed.get(tool) or last_failed.get((tool, arguments)))
            last_failed[tool] = last_failed[tool, arguments] = failed
    spent = imported["airline-gpt-4o"].recovery.retries
    assert (spent.retries, spent.time_s, spent.cost_usd) == (retries, None, None)


def test_costs_follow_from_the_usage_and_the_list_price(imported, data):
    def cost(run):
        used = [message["usage"] for message in replies(run) if message.get("usage")]
        return sum(
            2e-6 * usage["prompt_tokens"] + 8e-6 * usage["completion_tokens"] for usage in used
        )

    runs, costs = transcripts(data, "telecom-gpt-4.1"), imported["telecom-gpt-4.1"].costs
    successes = sum(run["success"] for run in runs)
    assert costs.per_success_usd == pytest.approx(sum(map(cost, runs)) / successes)
    assert costs.failures_usd == pytest.approx(sum(cost(run) for run in runs if not run["success"]))
    assert costs.projection is None  # the benchmark ran for minutes
    unpriced = imported["telecom-fine-tune"].costs
    assert (unpriced.failures, unpriced.failures_usd, unpriced.per_success_usd) == (10, None, None)


def test_a_window_share_is_reported_estimated_or_unknown(imported):
    [unknown] = imported["telecom-fine-tune"].by_window_share
    assert (unknown.least, unknown.failure.hits, unknown.failure.total) == (None, 10, 40)
    assert imported["airline-gpt-4o"].estimated_shares == 200
    assert imported["telecom-gpt-4.1"].estimated_shares == 0
