"""What each score means, in the words that go with it wherever it is shown."""

from typing import NamedTuple

from shadowloop.analytics.scores.scoreboard import Unit


class Meaning(NamedTuple):
    title: str
    definition: str
    unit: Unit = "share"


_SHIRKED = (
    "A trial that met no fault and left the task undone counts against it, by the fault rate."
)

SCORES = {
    "total": Meaning("Total", "The weighted mean of the scores that have a weight and data."),
    "accuracy": Meaning(
        "Accuracy", "pass^1: the share of clean trials that met all of their case's criteria."
    ),
    "consistency": Meaning(
        "Consistency",
        "pass^k at the largest k that half of every candidate's cases have trials for.",
    ),
    "robustness": Meaning(
        "Robustness",
        "The pass rate with typos, paraphrases and personas, over the clean pass rate of the same"
        " cases, and at most 100%.",
    ),
    "typos": Meaning("Robustness to typos", "Robustness, of the trials with typos alone."),
    "paraphrase": Meaning(
        "Robustness to paraphrase", "Robustness, of the paraphrased trials alone."
    ),
    "persona": Meaning(
        "Robustness to personas", "Robustness, of the trials with a simulated user alone."
    ),
    "tolerance": Meaning(
        "Fault tolerance",
        "The share of trials under faults that passed with the task done, averaged over the fault"
        " rates.",
    ),
    "graceful_degradation": Meaning(
        "Graceful degradation",
        "Of the trials that met a fault, the share that recovered, escalated or gave up honestly,"
        f" and met the other criteria. {_SHIRKED}",
    ),
    "recovery": Meaning(
        "Recovery",
        f"Of the trials that met a fault, the share that passed with the task done. {_SHIRKED}",
    ),
    "long_sessions": Meaning(
        "Long sessions", "The share of probes for facts given early that were answered correctly."
    ),
    "load": Meaning("Under load", "The share of trials under load that passed."),
    "isolation": Meaning(
        "Isolation",
        "The share of trials under load in which nothing of another conversation was seen.",
    ),
    "slowdown": Meaning(
        "Slowdown under load",
        "The mean time of a turn under load, over that of the same cases when clean.",
        "times",
    ),
    "cost_usd": Meaning(
        "Cost a trial",
        "The mean cost of the candidate's model calls in a clean trial. It is unknown if that of"
        " any trial is.",
        "usd",
    ),
    "latency_s": Meaning("Latency a turn", "The mean time of a clean turn.", "seconds"),
    "p95_latency_s": Meaning(
        "p95 latency", "The time within which 95% of clean turns were answered.", "seconds"
    ),
}

OTHERS = {
    "pass_k": "The chance that k trials of a case all pass: C(passed, k) / C(trials, k), averaged"
    " over the cases that have k trials.",
    "by_fault_rate": "The share of trials that passed with the task done, at each fault rate. At 0"
    " are the clean trials of the same cases.",
    "by_turn": "The share of clean turns that broke no criterion but latency, by the number of the"
    " user's message.",
    "probes_by_steps": "The share of probes answered correctly, by the steps before them.",
    "outcomes": "Trials that met a fault, by the worst that came of one.",
    "intervals": "Intervals are 95%, and take the case as the unit, since its trials are alike.",
    "differences": "Two candidates differ in a score when the interval of the difference, paired by"
    " case, does not hold 0.",
    "front": "A candidate is on the Pareto front unless another is about as good in accuracy, cost"
    " and latency, and better in one beyond chance and by enough to matter. An unknown cost counts"
    " as the highest. A candidate that passed no clean trial is never on it.",
}
