"""How often the default alert rules fire on steady traffic, and how soon on a fault. Seeded.

Each stream starts with an empty store. The rules are the product's own functions, and `Store`
stands in for the queries that feed them.
"""

import argparse
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

import numpy as np

from benchmarks import drift_simulation
from shadowloop.server.alerts.rules import quality, rates
from shadowloop.server.alerts.rules.activity import silent
from shadowloop.server.alerts.rules.traffic import (
    BASELINE_LAG_S,
    DAY_S,
    MIN_USUAL_RUNS,
    NEWEST_RUNS,
    WEEK_S,
    FindingBaseline,
    LabelledRuns,
    LiveFinding,
    LiveRun,
    LiveTraffic,
    TrafficBaseline,
    TrafficRate,
    VersionBaseline,
)
from shadowloop.server.config.alerts import AlertRules
from shadowloop.server.drift.samples import AMOUNTS, MetricSeries, Sample
from shadowloop.server.drift.schedule import ConversationTimeline
from shadowloop.server.stats.likelihood import kl_divergence

SETTINGS = AlertRules()
RULES = (rates.trip_rate, rates.assertion_failures, rates.tail_latency, quality.success_rate)
RULES += (quality.error_rate, quality.refusals, quality.empty_replies, quality.new_error)
RULES += (quality.call_errors, quality.reply_length)
TOOLS = {"lookup": 0.9, "refund": 0.3, "escalate": 0.05}  # the share of runs that call each
TRIP, BROKEN = LiveFinding("repeated_call", 5, False), LiveFinding("false_success", 3, True)
SAME_ALERT_S = 3600


@dataclass(frozen=True)
class Shape:
    """A kind of traffic. The rates are shares of runs."""

    a_day: int
    """Conversations a day."""
    errors: float
    failures: float = 0.1
    refusals: float = 0.02
    empties: float = 0.005
    findings: float = 0.01
    turns: float = 1
    cycle: float = 0.8
    deploy_days: float = 2
    reply_length: float = 300
    new_errors: float = 0


STEADY = {  # with the days of one stream, and the number of streams
    "light, no errors": (Shape(10, 0, findings=0.001), 365, 3),
    "light, 10% errors, 3 runs each": (Shape(10, 0.1, 0.4, turns=3), 365, 2),
    "3% errors, a deploy a day": (Shape(100, 0.03, deploy_days=1), 200, 2),
    "10% errors, 3 runs each": (Shape(100, 0.1, 0.3, 0.1, turns=3, cycle=1), 50, 2),
    "1% errors, no daily cycle": (Shape(1000, 0.01, 0.02, cycle=0), 100, 1),
    "heavy, 5% errors": (Shape(20_000, 0.05, deploy_days=1), 5, 1),
}
FAULTS = {
    "Every run ends in an error": {"errors": 1},
    "Errors rise from 3% to 20%": {"errors": 0.2},
    "Success falls from 90% to 0%": {"failures": 1},
    "Success falls from 90% to 60%": {"failures": 0.4},
    "Every reply refuses": {"refusals": 1},
    "A fifth of the replies are empty": {"empties": 0.2},
    "Replies are a fifth as long": {"reply_length": 60},
    "A version has a new error in 5% of runs": {"new_errors": 0.05},
    "Findings rise from 1% to 50%": {"findings": 0.5},
}


def runs_of(shape, start_s, end_s, random, version=None):
    """Return the runs of the conversations that begin in a period, oldest first."""
    count = random.poisson(2 * shape.a_day * (end_s - start_s) / DAY_S)
    begun_s = random.uniform(start_s, end_s, count)
    begun_s = begun_s[
        2 * random.random(count) < 1 + shape.cycle * np.sin(2 * np.pi * begun_s / DAY_S)
    ]
    runs = []
    for at_s in begun_s.tolist():
        conversation, turns = str(at_s), random.geometric(1 / shape.turns)
        draws = random.random(7)  # Its turns share them, so what goes wrong tends to do so again.
        for turn in range(turns):
            draws = np.where(random.random(7) < 0.5, draws, random.random(7))
            error, failure, refusal, empty, trip, broken, new = draws.tolist()
            marks = [f"called:{tool}" for tool, share in TOOLS.items() if random.random() < share]
            if marks and random.random() < shape.errors:
                marks += errors_at(marks[-1].replace("called", "tool"), random)
            if error < shape.errors:
                marks += errors_at("run", random)
            elif new < shape.new_errors:
                marks += ["failed:run", "raised:NewError:run"]
            else:
                bad = ["refusal"] * (refusal < shape.refusals) or ["empty"] * (
                    empty < shape.empties
                )
                marks += ["replied", *bad]
            length = shape.reply_length * random.lognormal(0, 0.7) / (1 + turn)
            runs.append(
                LiveRun(
                    str(random.random()),
                    conversation,
                    at_s + 60 * turn,
                    at_s + 60 * turn,
                    random.lognormal(1, 0.6),
                    findings=(TRIP,) * (trip < shape.findings)
                    + (BROKEN,) * (broken < shape.findings),
                    version=version or f"v{int(at_s / DAY_S / shape.deploy_days)}",
                    marks=marks,
                    reply_length=int(length) + 1 if marks[-1] == "replied" else None,
                    success=failure >= shape.failures if turn == turns - 1 else None,
                )
            )
    return sorted(runs, key=lambda run: run.active_s)


def errors_at(place, random):
    """The kinds follow Zipf's law, so that ones never seen before keep coming."""
    return [f"failed:{place}", f"raised:Error{random.zipf(1.5)}:{place}"]


def traits(run):
    return [*run.marks, *run.findings, *[("success", run.success)] * (run.success is not None)]


class Store:
    """Gives the rules what the queries would, at moments that only move forward."""

    def __init__(self, runs):
        self.runs = [run._replace(position=len(runs) - index) for index, run in enumerate(runs)]
        self.at_s = np.array([run.active_s for run in runs])
        self.lengths = np.array([run.reply_length or np.nan for run in runs])
        self.durations_s = np.array([run.duration_s for run in runs])
        self.labelled = [run for run in self.runs if run.success is not None]
        self.labels = np.cumsum([0, *(run.success is not None for run in runs)])
        self.failures = np.cumsum([0, *(run.success is False for run in runs)])
        self.first = self.last = 0
        self.seen, self.counts, self.began_s = Counter(), defaultdict(Counter), {}
        self.amounts = (-np.inf, None, None)

    def count(self, run, step):
        for trait in ("", *traits(run)):
            self.began_s.setdefault(trait or run.version, run.active_s)
            self.seen[run.conversation, trait] += step
            if self.seen[run.conversation, trait] == (step > 0):
                self.counts[run.version][trait] += step

    def baseline(self, now_s):
        until_s = now_s - BASELINE_LAG_S
        first, old, last = self.at_s.searchsorted([now_s - WEEK_S, until_s - DAY_S, until_s])
        for step, start, end in ((1, self.last, last), (-1, self.first, first)):
            for run in self.runs[start:end]:
                self.count(run, step)
        self.first, self.last = first, last
        if now_s - self.amounts[0] > min(3600, now_s / 10):
            is_old = old - first >= MIN_USUAL_RUNS
            durations_s = self.durations_s[first : old if is_old else last]
            lengths = self.lengths[first:old][np.isfinite(self.lengths[first:old])]
            self.amounts = (
                now_s,
                np.quantile(durations_s, 0.95) if len(durations_s) >= MIN_USUAL_RUNS else None,
                np.quantile(lengths, [0.25, 0.5, 0.75]) if len(lengths) >= MIN_USUAL_RUNS else None,
            )
        versions = [
            VersionBaseline(version, counts[""], self.began_s[version], +counts)
            for version, counts in self.counts.items()
            if counts[""] > 0
        ]
        past = TrafficBaseline(
            until_s, sum(each.conversations for each in versions), self.at_s[first]
        )
        past = replace(
            past, versions=versions, p95_s=self.amounts[1], reply_quartiles=self.amounts[2]
        )
        findings = [
            FindingBaseline(
                kind.rule, kind.is_assertion, past.count(kind), None, self.began_s[kind]
            )
            for kind in (TRIP, BROKEN)
            if kind in self.began_s
        ]
        return replace(past, findings=findings)

    def signals(self, index):
        """Return what the rules find just after one run."""
        now_s, end = self.at_s[index], index + 1
        past = self.baseline(now_s)
        labels = self.labels[end] - self.labels[self.first]
        labelled = LabelledRuns(
            self.labelled[self.labels[end] - min(labels, NEWEST_RUNS) : self.labels[end]][::-1],
            labels,
            self.failures[end] - self.failures[self.first],
            end - self.first,
        )
        newest = self.runs[max(self.first, end - NEWEST_RUNS) : end][::-1]
        traffic = LiveTraffic("agent", newest, past, labelled=labelled)
        return [
            signal
            for rule in RULES
            for signal in rule(traffic, getattr(SETTINGS, rule.__name__), now_s)
        ]


def moments_to_look(runs):
    """Return each run that ends an unusual cluster of any trait, and four others a day.

    Looking after every run would take hours. A cluster needs a third of the evidence that an alert
    does, against the true rate and not twice that.
    """
    rows = defaultdict(list)
    for index, run in enumerate(runs):
        tails = ["slow"] * (run.duration_s > 14) + ["short"] * ((run.reply_length or 150) < 100)
        for trait in traits(run) + tails:
            rows[trait].append(index)
    looks = set(np.unique([run.active_s // (DAY_S / 4) for run in runs], return_index=True)[1])
    for trait, indices in rows.items():
        if trait in ("replied", ("success", True)) or str(trait).startswith("called:"):
            continue
        at, share = np.array(indices), np.array(len(indices) / len(runs))
        looks.update(at[:1] if isinstance(trait, LiveFinding) else ())
        for hits in (size for size in (3, 5, 8, 13, 21, 34, 55) if size <= len(at)):
            sizes = at[hits - 1 :] - at[: len(at) - hits + 1] + 1
            evidence = sizes * kl_divergence(hits / sizes, share) * (hits / sizes > share)
            looks.update(
                at[hits - 1 :][
                    evidence > max(3, np.log(len(runs) / runs[-1].active_s * DAY_S * 1000) / 3)
                ]
            )
    return sorted(looks)


def silences(runs):
    """Return how often `silent` fires, which is at the end of a gap if at all."""
    begun_s = np.sort([float(name) for name in {run.conversation for run in runs}])
    minutes_s, begun = np.unique(begun_s // 60 * 60, return_counts=True)
    at_s = np.array([run.active_s for run in runs])
    return sum(
        any(
            silent(
                TrafficRate("agent", at_s[gap], minutes_s, begun), SETTINGS.silent, at_s[gap + 1]
            )
        )
        for gap in np.flatnonzero(np.diff(at_s) >= SETTINGS.silent.at_least_s)
    )


def drifts(runs, days, random):
    """Return how many of drift's tests fire in the first days, on each conversation's last run."""
    runs = [run for run in runs if run.success is not None and run.active_s < days * DAY_S]
    series, pairs = {}, []
    for row, run in enumerate(runs):
        found = [("success",), *[("success", None, "true")] * run.success]
        found += [("tools", mark, "1") for mark in run.marks if not mark.startswith("raised:")]
        pairs += [(row, series.setdefault(MetricSeries(*each), len(series))) for each in found]
    amounts = np.full((len(runs), len(AMOUNTS)), np.nan)
    for name, field in (("run_s", "duration_s"), ("reply_length", "reply_length")):
        amounts[:, list(AMOUNTS).index(name)] = [getattr(run, field) or np.nan for run in runs]
    sample = Sample.of(amounts, list(series), *np.array(pairs).T)
    everyone, rows = np.ones(len(runs), bool), np.arange(len(runs))
    at_s = np.array([run.active_s for run in runs])
    timeline = ConversationTimeline(at_s, random.random(len(runs)), everyone, everyone)
    stream = drift_simulation.Stream(drift_simulation.Pool(sample, rows, rows), timeline, rows)
    return drift_simulation.false_alarms(stream, days)[0]


def false_alarms(shape, days, seed, drift_days=0):
    """Return the alerts of a steady stream, by rule. "first" is the first finding of a kind."""
    random = np.random.default_rng(seed)
    runs = runs_of(shape, 0, days * DAY_S, random)
    store, alarms, last_s = Store(runs), Counter(), {}
    for index in moments_to_look(runs):
        for signal in store.signals(index):
            if runs[index].active_s - last_s.get(signal.id, -np.inf) > SAME_ALERT_S:
                alarms["first" if signal.summary.endswith("done so before") else signal.rule] += 1
            last_s[signal.id] = runs[index].active_s
    alarms.update(silent=silences(runs), drift=drift_days and drifts(runs, drift_days, random))
    return +alarms


def runs_until_noticed(shape, fault, seed, limit=400):
    """Return how many runs of a faulty new version it takes to fire, after a steady week."""
    random = np.random.default_rng(seed)
    before = runs_of(shape, 0, WEEK_S, random)
    faulty = replace(shape, cycle=0, **fault)
    after = runs_of(faulty, WEEK_S, WEEK_S + limit * DAY_S / shape.a_day, random, "new")
    store = Store(before + after)
    fired = (count for count in range(1, len(after) + 1) if store.signals(len(before) + count - 1))
    return next(fired, np.inf)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--drift-days", type=int, default=10, help="of each stream, at most")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print("| traffic | conversations a day | days | false alarms | first findings |")
    for number, (name, (shape, days, streams)) in enumerate(STEADY.items()):
        alarms = Counter()
        for stream in range(streams):
            seed = [options.seed, number, stream]
            alarms += false_alarms(shape, days, seed, min(days, options.drift_days))
        first = alarms.pop("first", 0)
        print(
            f"| {name} | {shape.a_day:,} | {days * streams} | {dict(alarms) or 0} | {first} |",
            flush=True,
        )
    print("\n| fault | median runs to an alert, at 20 a day | at 1,000 a day |")
    for name, fault in FAULTS.items():
        medians = [
            statistics.median(
                runs_until_noticed(Shape(a_day, 0.03), fault, seed) for seed in range(5)
            )
            for a_day in (20, 1000)
        ]
        print(f"| {name} | {medians[0]:g} | {medians[1]:g} |", flush=True)


if __name__ == "__main__":
    main()
