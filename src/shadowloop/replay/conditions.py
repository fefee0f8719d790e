"""The kinds of condition that a replay can be asked for."""

from collections.abc import Callable, Iterable

from shadowloop.records.replays import Condition, ConditionKind
from shadowloop.replay.faulting import faults
from shadowloop.replay.load.condition import load
from shadowloop.replay.scenarios import Scenario, Setup
from shadowloop.replay.stress.long_sessions import long_sessions
from shadowloop.replay.stress.paraphrases import paraphrases
from shadowloop.replay.stress.personas import personas
from shadowloop.replay.stress.typos import typos


def clean(setup: Setup) -> Iterable[Scenario]:
    return [Scenario(Condition(), setup.suite.cases, setup.trials)]


# Each raises `InputError` where a setting that it needs is missing.
CONDITIONS: dict[ConditionKind, Callable[[Setup], Iterable[Scenario]]] = {
    "clean": clean,
    "faults": faults,
    "typos": typos,
    "paraphrase": paraphrases,
    "persona": personas,
    "long": long_sessions,
    "load": load,
}
