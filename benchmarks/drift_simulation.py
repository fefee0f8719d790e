"""How often drift is found in unchanged traffic, and how soon a change of model is.

The real runs go once through a store and drift's own queries. A stream draws from them at random,
at a rate that follows the day, and drift's own code chooses the tests and decides. No name of a
model or version is among what is measured.
"""

import argparse
import os
import statistics
import tempfile
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from shadowloop.server.config.analysis import DriftSettings
from shadowloop.server.drift import schedule
from shadowloop.server.drift.comparison import compare
from shadowloop.server.drift.query import decide, sample_of_runs
from shadowloop.server.drift.samples import Sample
from shadowloop.server.drift.schedule import DAY_S, ConversationTimeline
from shadowloop.server.ingest.importer import import_files
from tests.support.workspace import Workspace

SETTINGS = DriftSettings()
FILES = ("airline-gpt-4o", "retail-gpt-4o", "retail-gpt-4o-mini", "telecom-gpt-4.1")
FILES += ("telecom-fine-tune",)
UNCHANGED = (("airline", "gpt-4o"), ("retail", "gpt-4o"), ("telecom", "gpt-4.1"))
SWITCHES = (("retail", "gpt-4o", "gpt-4o-mini"), ("telecom", "gpt-4.1", "fine-tune"))
STREAM_DAYS = 35  # each stream starts with an empty store
READ_EVERY_S = 15
TICK_S = schedule.windows(SETTINGS)[0].every_s


@dataclass(frozen=True)
class Pool:
    """The rows of `sample` that traffic is drawn from, before a switch and after it."""

    sample: Sample
    before: np.ndarray
    after: np.ndarray


@dataclass(frozen=True)
class Stream:
    pool: Pool
    timeline: ConversationTimeline
    draws: np.ndarray

    def drawn(self, test):
        return replace(test, baseline=self.draws[test.baseline], recent=self.draws[test.recent])

    def has_drift(self, test):
        test = self.drawn(test)
        return compare(self.pool.sample, test.baseline, test.recent, SETTINGS, test.alpha).has_drift

    def moved(self, now_s):
        due = [self.drawn(test) for test in schedule.tests_by_clock(self.timeline, SETTINGS, now_s)]
        return [shift for shift in decide(self.pool.sample, due, SETTINGS) if shift.drifted]

    def first(self, count):
        line = self.timeline
        columns = (line.at_s, line.hashes, line.may_be_baseline, line.may_be_recent)
        return ConversationTimeline(*(column[:count] for column in columns))


def load_runs(data, folder):
    workspace = Workspace(folder)
    workspace.configure((data / "shadowloop.toml").read_text())
    files = [data / f"{name}.jsonl.gz" for name in FILES]
    import_files(workspace.store, files, config=workspace.warehouse.config)
    return workspace


def pool_of(workspace, agent, before, after=None):
    runs = workspace.rows("SELECT agent, version, run_id FROM runs")
    sides = [[run[2] for run in runs if run[:2] == (agent, name)] for name in (before, after)]
    return Pool(*sample_of_runs(workspace.warehouse, *sides))


def stream_of(pool, runs_a_day, days, random, changed=(np.inf, np.inf)):
    """The busiest hour has three times the runs of the quietest."""
    at_s = np.sort(random.uniform(0, days * DAY_S, random.poisson(1.5 * runs_a_day * days)))
    at_s = at_s[random.uniform(0, 1.5, len(at_s)) < 1 + np.sin(2 * np.pi * at_s / DAY_S) / 2]
    draws = random.choice(pool.before, len(at_s))
    first, last = at_s.searchsorted(changed)
    draws[first:last] = random.choice(pool.after, last - first)
    everyone = np.ones(len(at_s), bool)
    return Stream(
        pool, ConversationTimeline(at_s, random.random(len(at_s)), everyone, everyone), draws
    )


def false_alarms(stream, days):
    """The tests that found drift, and all tests. Several of the former may be one alert."""
    found, first_s = [], days * DAY_S
    for window in schedule.windows(SETTINGS):
        for end_s in np.arange(window.every_s, days * DAY_S + 1, window.every_s):
            if test := schedule.test_for_window(stream.timeline, SETTINGS, window, end_s):
                found.append(stream.has_drift(test))
                first_s = min(first_s, end_s)
    # Until a window by the clock is full, each reading is a new test.
    for count in np.unique(stream.timeline.at_s.searchsorted(np.arange(0, first_s, READ_EVERY_S))):
        found += map(stream.has_drift, schedule.tests_by_order(stream.first(count), SETTINGS))
    return sum(found), len(found)


def switch(pool, runs_a_day, random):
    """The runs until it is noticed, what is named, and the runs until a rollback resolves it.

    The switch comes at any time of the ninth day, and is rolled back a day later.
    """
    start_s = (8 + random.random()) * DAY_S
    end_s = start_s + DAY_S
    stream = stream_of(pool, runs_a_day, 12, random, (start_s, end_s))

    def runs_until(since_s, drifts):
        for now_s in np.arange(since_s // TICK_S + 1, (since_s + 1.5 * DAY_S) // TICK_S) * TICK_S:
            if bool(moved := stream.moved(now_s)) == drifts:
                return int(np.diff(stream.timeline.at_s.searchsorted([since_s, now_s]))[0]), moved
        return np.inf, []

    noticed, moved = runs_until(start_s, True)
    return noticed, moved, runs_until(end_s, False)[0]


def show_unchanged(workspace, runs_a_day, days, random):
    for agent, version in UNCHANGED:
        pool = pool_of(workspace, agent, version)
        lengths = np.diff([*range(0, days, STREAM_DAYS), days])
        counts = [
            false_alarms(stream_of(pool, runs_a_day, length, random), length) for length in lengths
        ]
        alarms, made = np.sum(counts, axis=0)
        print(f"{agent} unchanged: {alarms} false alarms in {days} days ({made:,} looks)")


def show_switches(workspace, runs_a_day, repeats, random):
    for agent, before, after in SWITCHES:
        pool = pool_of(workspace, agent, before, after)
        noticed, moved, resolved = zip(
            *(switch(pool, runs_a_day, random) for _ in range(repeats)), strict=True
        )
        print(
            f"{agent}, {before} to {after}: noticed in {sum(map(bool, moved))} of {repeats}, after "
            f"a median of {statistics.median(noticed):,.0f} runs (at most {max(noticed):,}); "
            f"resolved {statistics.median(resolved):,.0f} runs after a rollback "
            f"(at most {max(resolved):,})"
        )
        firsts = [shifts[0] for shifts in moved if shifts]
        examples = {(shift.metric, shift.subject): shift.sentence for shift in firsts}
        for key, times in Counter((shift.metric, shift.subject) for shift in firsts).most_common():
            print(f"  named first {times} times: {examples[key]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    folder = os.environ.get("SHADOWLOOP_TEST_DATA")
    parser.add_argument("--data", type=Path, default=folder, required=not folder)
    parser.add_argument("--runs-a-day", type=int, nargs="+", default=[1000, 100_000])
    parser.add_argument("--days", type=int, default=105, help="of each agent's unchanged traffic")
    parser.add_argument("--switches", type=int, default=20)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        workspace = load_runs(options.data, Path(folder))
        for runs_a_day in options.runs_a_day:
            print(f"{runs_a_day:,} runs a day")
            randoms = np.random.default_rng([options.seed, runs_a_day]).spawn(2)
            if options.switches:
                show_switches(workspace, runs_a_day, options.switches, randoms[0])
            if options.days:
                show_unchanged(workspace, runs_a_day, options.days, randoms[1])


if __name__ == "__main__":
    main()
