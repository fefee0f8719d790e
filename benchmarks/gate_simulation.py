"""How often the gate is wrong when it is read after every run, and how soon it is right.

Each state that a conversation can be in goes once through a real store and the gate's queries. A
rollout draws conversations, plays their runs and shadows in time, and hands the gate the rows that
those queries gave. Nothing here decides what has settled or what counts as evidence.
"""

import argparse
import functools
import itertools
import math
import statistics
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from shadowloop.analytics.gate.betting import has_won, winnings_above, winnings_below
from shadowloop.analytics.gate.conversations import Conversations, count_settled
from shadowloop.analytics.gate.decision import decide
from shadowloop.analytics.gate.measures import measures
from shadowloop.analytics.gate.reading import observe
from shadowloop.analytics.gate.results import GateTarget
from shadowloop.analytics.queries import with_views
from tests.support import airline, shadowed
from tests.support.shadowed import HANDOFF, WRITE, Answer, Turn
from tests.support.workspace import Workspace

BETWEEN_CONVERSATIONS_S = 60
BETWEEN_TURNS_S = 600
SHADOW_S, FAILURE_S = 5, 400  # a failure comes after its timeouts and retries
AIRLINE_CASES = 5000
LATE = 3  # the turns of a conversation that writes late
_SIDE_LIMITS = (
    *("max_handoff_change", "max_added_failures", "max_added_trips"),
    *("max_added_assertion_failures", "max_cost_ratio", "max_latency_ratio"),
)
_ACTS = {
    "same": Answer((WRITE,)),
    "misses": Answer(),
    "adds": Answer((WRITE, WRITE)),
    "fails": Answer(result="failed"),
    "hands off": Answer((WRITE, HANDOFF)),
    "trips": Answer((WRITE,), rules=("repeated_call",)),
    # Five times the reference's, over `LATE` turns and after the gate's grace. If half of the
    # conversations are so, the candidate's mean share is 2/3, which is a ratio of 2.
    "dear": Answer((WRITE,), cost_usd=0.13),
    "slow": Answer((WRITE,), seconds=13.75),
}


@dataclass(frozen=True)
class Scenario:
    """In `rate` of the conversations that write, the candidate does `act`; in `floor`, the control.

    The candidate's differences are all in long conversations, so counting early flatters it. With
    `only`, every limit but that one is off.
    """

    name: str
    act: str = "misses"
    rate: float = 0.0
    floor: float | None = None
    failing_controls: float = 0.0
    chats: float = 0.0
    only: str | None = "divergence"
    conversations: int = 1000

    @property
    def settings(self):
        control = "" if self.floor is None else 'control = "support:v1"\n'
        keys = {"divergence": ("promote_below", "reject_above")} | {k: (k,) for k in _SIDE_LIMITS}
        off = [key for name in keys if self.only not in (None, name) for key in keys[name]]
        return (
            f'{shadowed.AGENT}{control}[agents.support.candidates.v2]\nentry = "support:v2"\n'
            + "[agents.support.gate]\n"
            + "".join(f"{key} = false\n" for key in off)
        )

    def kinds(self):
        """Each kind of conversation, as its turns, with its chance."""
        has_control = self.floor is not None
        chat = shadowed.agreed(control=has_control)
        candidates = [("same", 1, (1 - self.rate) / 2), ("same", LATE, (1 - self.rate) / 2)]
        candidates.append((self.act, LATE, self.rate))
        controls = [(None, 1.0)]
        if has_control:
            works = 1 - self.failing_controls
            controls = [("same", works * (1 - self.floor)), (self.act, works * self.floor)]
            controls.append(("fails", self.failing_controls))
        kinds = [([chat], self.chats)]
        for (act, turns, ours), (control, theirs) in itertools.product(candidates, controls):
            last = Turn((WRITE,), _ACTS[act], _ACTS.get(control))
            kinds.append(([chat] * (turns - 1) + [last], (1 - self.chats) * ours * theirs))
        return [(turns, chance) for turns, chance in kinds if chance]


def rows_of(conversations, places):
    return Conversations(**{name: rows[places] for name, rows in vars(conversations).items()})


class Bets:
    """For each row and measure: whether it has data, and its winnings each way. These add up."""

    def __init__(self, rows, limits, has_control):
        measured = [measures(rows_of(rows, [n]), limits, has_control) for n in range(len(rows))]

        def of_each(value):
            return np.array([[value(each) for each in of_row] for of_row in measured])

        self._alpha = limits.alpha
        self._data = of_each(lambda each: each.conversations)
        self._below = of_each(lambda each: winnings_below(each.at_worst, each.promote_below))
        self._above = of_each(lambda each: winnings_above(each.at_best, each.reject_above))

    def could_end(self, places):
        """For none of these rows, the first, the first two and so on: could there be a verdict?"""
        data, below, above = (
            np.cumsum(each[places], axis=0) for each in (self._data, self._below, self._above)
        )
        all_met = (has_won(below, self._alpha) | (data == 0)).all(axis=1) & data.any(axis=1)
        any_broken = has_won(above, self._alpha / data.shape[1]).any(axis=1)
        return [False, *(all_met | any_broken)]


class Simulation:
    def __init__(self, scenario, folder, **limits):
        """`limits` replace the scenario's."""
        self.scenario = scenario
        self.kinds, self.chances = zip(*scenario.kinds(), strict=True)
        self.states, self.first_state = [], []
        for turns in self.kinds:
            self.first_state.append(len(self.states))
            for count, turn in enumerate(turns):
                self.states += [[*turns[:count], Turn(turn.calls)], turns[: count + 1]]

        workspace = Workspace(folder)
        workspace.configure(scenario.settings)
        # The first shadow marks where the candidate's test begins, and its row is dropped.
        shadowed.add_conversations(workspace, [self.states[1], *self.states])
        agent = workspace.derived.config.agent("support")
        subject = GateTarget(agent="support", candidate="v2")
        self.observed = with_views(
            workspace.derived, lambda views: observe(views, subject, agent, shadowed.START_S)
        )
        self.rows = rows_of(self.observed.conversations, slice(1, None))
        assert len(self.rows) == len(self.states)
        self.limits = agent.gate.model_copy(update=limits)
        self.bets = Bets(self.rows, self.limits, self.observed.has_control)

    def rollout(self, seed, shortcut=True):
        """The first ruling that is no hold, or else None.

        The gate settles conversations after every event. With `shortcut`, it goes on to a whole
        ruling only where its bets could have won, which gives the same answer far sooner.
        """
        random = np.random.default_rng(seed)
        kinds = random.choice(len(self.kinds), self.scenario.conversations, p=self.chances)
        began_s = np.cumsum(random.exponential(BETWEEN_CONVERSATIONS_S, len(kinds)))
        states = np.array(self.first_state)[kinds]
        final = states + np.array([2 * len(turns) - 1 for turns in self.kinds])[kinds]
        could_end = self.bets.could_end(final)
        # One that has not begun is in its first state, so it lacks shadows and is not counted.
        live = replace(rows_of(self.rows, states), waited_from_s=began_s)

        finished = 0
        for now_s, number, state, is_run in self._events(kinds, began_s):
            states[number] = state
            live.lacks_shadows[number] = self.rows.lacks_shadows[state]
            if is_run:
                live.active_s[number] = now_s
            while finished < len(states) and states[finished] == final[finished]:
                finished += 1
            count = count_settled(live, self.limits, now_s)
            if shortcut and count <= finished and not could_end[count]:
                continue
            so_far = replace(
                rows_of(self.rows, states), waited_from_s=began_s, active_s=live.active_s
            )
            so_far = so_far.first(int(np.searchsorted(began_s, now_s, side="right")))
            observed = replace(self.observed, conversations=so_far, last_shadow_s=now_s)
            ruling = decide(observed, self.limits, now_s)
            if ruling.verdict != "hold":
                return ruling
        return None

    def _events(self, kinds, began_s):
        """Each run, and each arrival of its shadows, in the order of time."""
        events = []
        for number, (kind, start_s) in enumerate(zip(kinds, began_s.tolist(), strict=True)):
            for position, turn in enumerate(self.kinds[kind]):
                at_s = start_s + position * BETWEEN_TURNS_S
                fails = _ACTS["fails"] in (turn.candidate, turn.control)
                state = self.first_state[kind] + 2 * position
                events.append((at_s, number, state, True))
                events.append((at_s + (FAILURE_S if fails else SHADOW_S), number, state + 1, False))
        return sorted(events)


def _at_divergence_limits():
    for limit in (0.05, 0.20):
        at = Scenario("", chats=0.2)
        yield replace(at, name=f"{limit:.0%} missed, no control", rate=limit)
        yield replace(at, name=f"{limit:.0%} extra, no control", rate=limit, act="adds")
        noisy = replace(at, rate=0.3 + limit, floor=0.3)
        yield replace(noisy, name=f"{limit:.0%} missed over a floor of 30%")
        yield replace(
            noisy, name=f"{limit:.0%} over 30%, 15% of controls fail", failing_controls=0.15
        )


# At a limit, any verdict is wrong.
AT_LIMITS = [
    *_at_divergence_limits(),
    Scenario("5% more handoffs", "hands off", 0.05, only="max_handoff_change"),
    Scenario("5% more handoffs than a control", "hands off", 0.15, 0.1, only="max_handoff_change"),
    Scenario("2% failures", "fails", 0.02, only="max_added_failures"),
    Scenario("2% trips", "trips", 0.02, only="max_added_trips"),
    Scenario("twice the cost", "dear", 0.5, only="max_cost_ratio"),
    Scenario("twice the model time", "slow", 0.5, only="max_latency_ratio"),
]
AWAY_FROM_LIMITS = [
    Scenario("never differs, divergence alone"),
    Scenario("never differs, all defaults", only=None),
    Scenario("as noisy as its control (30%)", rate=0.3, floor=0.3, only=None, conversations=4000),
    Scenario("40% missed, no control", rate=0.4, only=None),
]


def airline_rollouts(data, folder, rollouts):
    """For each candidate, the rulings of rollouts on cases that are drawn with replacement."""
    workspace = Workspace(folder)
    workspace.configure((data / "shadowloop.toml").read_text())
    deals = enumerate(airline.deals(data))
    workspace.add_transcripts(*(run for deal in deals for run in airline.dealt(*deal)))
    agent = workspace.derived.config.agent("airline")
    for candidate in ("again", "idle"):
        subject = GateTarget(agent="airline", candidate=candidate)
        observed = with_views(
            workspace.derived, functools.partial(observe, subject=subject, settings=agent, now_s=0)
        )
        bets = Bets(observed.conversations, agent.gate, has_control=True)
        yield candidate, [_resampled(observed, bets, agent.gate, seed) for seed in range(rollouts)]


def _resampled(observed, bets, limits, seed):
    drawn = np.random.default_rng(seed).integers(len(observed.conversations), size=AIRLINE_CASES)
    for count in np.flatnonzero(bets.could_end(drawn)):
        so_far = rows_of(observed.conversations, drawn[:count])
        ruling = decide(replace(observed, conversations=so_far), limits, time.time())
        if ruling.verdict != "hold":
            return ruling
    return None


def summary(name, rulings):
    verdicts = [each.verdict if each else "hold" for each in rulings]
    shares = [f"{verdicts.count(each) / len(verdicts):.1%}" for each in ("promote", "reject")]
    ends = [each.conversations.evidence if each else math.inf for each in rulings]
    median = statistics.median(ends)
    cells = [name, *shares, "-" if median == math.inf else f"{median:,.0f}"]
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=200)
    parser.add_argument("--only", default="", help="Scenarios whose name has this in it.")
    parser.add_argument("--airline", type=Path, help="The folder of the public agent runs.")
    arguments = parser.parse_args()
    print("| true state | promoted | rejected | median evidence |\n| --- | --- | --- | --- |")
    for number, scenario in enumerate([*AT_LIMITS, *AWAY_FROM_LIMITS]):
        if arguments.only in scenario.name:
            with tempfile.TemporaryDirectory() as folder:
                simulation = Simulation(scenario, Path(folder))
            rulings = [simulation.rollout([number, seed]) for seed in range(arguments.rollouts)]
            print(summary(scenario.name, rulings), flush=True)
    if arguments.airline:
        with tempfile.TemporaryDirectory() as folder:
            for name, rulings in airline_rollouts(
                arguments.airline, Path(folder), arguments.rollouts
            ):
                print(summary(f"airline: {name}", rulings), flush=True)


if __name__ == "__main__":
    main()
