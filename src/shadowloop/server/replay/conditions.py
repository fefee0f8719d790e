"""The conditions that a replay can be asked for, and the scenarios for faults."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Literal

from shadowloop.records.errors import InputError
from shadowloop.records.faults import Fault, FaultKind
from shadowloop.server.config.replay import FaultSettings
from shadowloop.server.facts.replays import Condition, ConditionKind
from shadowloop.server.facts.suites import Suite
from shadowloop.server.replay.load import load
from shadowloop.server.replay.scenarios import Scenario, ScenarioContext
from shadowloop.server.replay.stress.long_sessions import long_sessions
from shadowloop.server.replay.stress.rewording import paraphrases, personas
from shadowloop.server.replay.stress.typos import typos

# Many writes answer with nothing when they succeed, so no agent could tell that one had not.
_NOT_IN_THE_MIX: dict[Literal["read", "write"], FaultKind] = {
    "read": "lost_answer",
    "write": "empty",
}


def faults(setup: ScenarioContext) -> Iterator[Scenario]:
    for condition in fault_conditions(setup.agent.replay.faults):
        _check_tools(condition, setup.suite)
        yield Scenario(condition, setup.suite.cases, setup.stress_trials)


def fault_conditions(settings: FaultSettings) -> Iterator[Condition]:
    def condition(name: str, level: float | None, given: tuple[Fault, ...]) -> Condition:
        completed = tuple(
            replace(
                fault,
                error=fault.error or settings.errors.get(fault.kind),
                raises=fault.raises and settings.raises,
            )
            for fault in given
        )
        return Condition(kind="faults", name=name, level=level, faults=completed)

    for rate in sorted(set(settings.rates)):
        yield condition(f"faults {rate * 100:g}%", rate, tuple(_mix(settings, rate)))
    for name, given in settings.named.items():
        yield condition(f"faults {name}", None, given)


def _mix(settings: FaultSettings, rate: float) -> Iterator[Fault]:
    for effect, unfit in _NOT_IN_THE_MIX.items():
        kinds = [kind for kind in dict.fromkeys(settings.kinds) if kind != unfit]
        for kind in kinds:
            yield Fault(kind, settings.tools, rate / len(kinds), effect=effect)


def _check_tools(condition: Condition, suite: Suite) -> None:
    """A misspelt tool would meet no fault, and every candidate would look robust."""
    known = {tool for case in suite.cases for tool in case.effects}
    known |= {str(tool.get("name")) for case in suite.cases for tool in case.tools}
    for glob in sorted({fault.tool for fault in condition.faults} - {"*"}):
        if not any(fnmatchcase(tool, glob) for tool in known):
            raise InputError(
                f'[agents.{suite.agent}.replay.faults]: no tool of the suite matches "{glob}"; '
                f"its tools are {', '.join(sorted(known)[:30]) or 'none'}"
            )


def clean(setup: ScenarioContext) -> Iterable[Scenario]:
    return [Scenario(Condition(), setup.suite.cases, setup.trials)]


# Each raises `InputError` where a setting that it needs is missing.
CONDITIONS: dict[ConditionKind, Callable[[ScenarioContext], Iterable[Scenario]]] = {
    "clean": clean,
    "faults": faults,
    "typos": typos,
    "paraphrase": paraphrases,
    "persona": personas,
    "long": long_sessions,
    "load": load,
}
