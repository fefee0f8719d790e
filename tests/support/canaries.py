"""Simulated live traffic of a canary and its reference, with a daily cycle."""

import numpy as np

from shadowloop.server.config.analysis import GateLimits
from shadowloop.server.gate.canary.comparison import compare_latest_release
from shadowloop.server.gate.canary.traffic import CanaryTraffic
from shadowloop.server.gate.canary.verdict import judge_canary
from shadowloop.server.gate.results import GateTarget

DAY_S = 86_400
# The canary's share of traffic, by the hours since it began.
WEIGHTS = {
    "5%": lambda hours: np.full(len(hours), 0.05),
    "50%": lambda hours: np.full(len(hours), 0.5),
    "90%": lambda hours: np.full(len(hours), 0.9),
    "ramp": lambda hours: np.select([hours < 4, hours < 8, hours < 16], [0.05, 0.25, 0.6], 1.0),
    "switch": lambda hours: np.ones(len(hours)),
}


def schedule(seed, weights, a_day=1500):
    """Return a generator, each conversation's start and side, and how bad its hour is (0 to 1).

    The reference has two days alone. The canary then has one, from a random time of day.
    """
    chance = np.random.default_rng(seed)
    began_s = np.sort(chance.uniform(-2 * DAY_S, DAY_S, 3 * a_day))
    is_canary = (began_s > 0) & (chance.random(len(began_s)) < WEIGHTS[weights](began_s / 3600))
    began_s += chance.uniform(10 * DAY_S, 11 * DAY_S)
    return chance, began_s, is_canary, (1 + np.sin(2 * np.pi * began_s / DAY_S)) / 2


def traffic(began_s, is_canary, **columns):
    """Return healthy conversations of one run each, but for `columns`."""
    given = {
        **dict.fromkeys(("can_continue", "is_shared", "unfinished", "errors", "trips"), 0),
        **dict.fromkeys(("assertions", "handoffs", "tool_errors", "refusals"), 0),
        **dict.fromkeys(("runs", "steps", "duration_s", "cost_usd"), 1),
        "success": np.nan,
        "began_s": began_s,
        "active_s": began_s,
        "is_canary": is_canary,
        "references_before": np.cumsum(~is_canary),
        **columns,
    }
    full = {name: np.full(len(began_s), values, float) for name, values in given.items()}
    full.setdefault("unsuccessful", (full["success"] == 0) * full["runs"])
    full.setdefault("successes", (full["success"] == 1) * full["runs"] * (full["errors"] == 0))
    full["failures"] = np.maximum(full["unsuccessful"], full["errors"])
    names = ("error", "failed_tool", "trip", "assertion", "handoff")
    return CanaryTraffic(full | dict.fromkeys(names, np.full(len(began_s), None)))


def judge(live, now_s=None, **limits):
    """Return the verdict on v2, a minute after the last conversation began."""
    now_s = live["began_s"][-1] + 60 if now_s is None else now_s
    comparison = compare_latest_release(live, GateLimits(**limits), now_s)
    return judge_canary(comparison, GateTarget(agent="a", candidate="v2", reference="v1"), "v2")
