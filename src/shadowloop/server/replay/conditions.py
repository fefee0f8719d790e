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


def clean(context: ScenarioContext) -> Iterable[Scenario]:
    """Return the scenario that plays every case as it was recorded."""
    return [Scenario(Condition(), context.suite.cases, context.trials)]


def faults(context: ScenarioContext) -> Iterator[Scenario]:
    """Yield a scenario for each fault rate, and for each named set of faults."""
    for condition in fault_conditions(context.agent.replay.faults):
        _check_tools(condition, context.suite)
        yield Scenario(condition, context.suite.cases, context.stress_trials)


def fault_conditions(settings: FaultSettings) -> Iterator[Condition]:
    """Yield the conditions that the fault settings ask for."""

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
    """Yield a fault of each kind for reads and for writes. The kinds share the rate evenly."""
    for effect, excluded in _NOT_IN_THE_MIX.items():
        kinds = [kind for kind in dict.fromkeys(settings.kinds) if kind != excluded]
        for kind in kinds:
            yield Fault(kind, settings.tools, rate / len(kinds), effect=effect)


def _check_tools(condition: Condition, suite: Suite) -> None:
    """Raise `InputError` for a misspelt tool, which would make every candidate look robust."""
    known = {tool for case in suite.cases for tool in case.effects}
    known |= {str(tool.get("name")) for case in suite.cases for tool in case.tools}
    for glob in sorted({fault.tool for fault in condition.faults} - {"*"}):
        if not any(fnmatchcase(tool, glob) for tool in known):
            raise InputError(
                f'[agents.{suite.agent}.replay.faults]: no tool of the suite matches "{glob}"; '
                f"its tools are {', '.join(sorted(known)[:30]) or 'none'}"
            )


CONDITIONS: dict[ConditionKind, Callable[[ScenarioContext], Iterable[Scenario]]] = {
    "clean": clean,
    "faults": faults,
    "typos": typos,
    "paraphrase": paraphrases,
    "persona": personas,
    "long": long_sessions,
    "load": load,
}
"""The function that makes each condition's scenarios.

Each raises `InputError` if a setting that it needs is missing. To add a condition, write a function
like `clean`, and list it here and in `ConditionKind`.
"""
