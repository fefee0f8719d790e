"""Inject faults into the decorated tools that a test's own code reaches."""

from fnmatch import fnmatchcase
from typing import Self

from opentelemetry.trace import SpanContext

from shadowloop.records import attributes
from shadowloop.records.config import DEFAULTS
from shadowloop.records.errors import InputError
from shadowloop.records.faults import Fault, FaultKind, FaultOutcome
from shadowloop.records.ids import derive_id
from shadowloop.rules.effects import configured_effect
from shadowloop.rules.replay.fault_outcomes import worst
from shadowloop.sdk.faults.errors import resolve
from shadowloop.sdk.faults.injector import Injector
from shadowloop.sdk.interceptor import Answer, Asked, Settle, injection
from shadowloop.sdk.position import current_scope
from shadowloop.sdk.snapshots import Snapshot
from shadowloop.sdk.tool_arguments import is_credential, presumably_chosen
from shadowloop.sdk.tool_call import known_tools
from shadowloop.testing.outcomes import outcomes_of
from shadowloop.testing.recording import Recording


class Faults:
    """Active while it is entered, and only in that thread or task and the work that it starts.

    `met` lists the tool and the kind of each fault so far.
    """

    def __init__(self, recording: Recording, *faults: Fault, seed: int = 0) -> None:
        if not faults or not all(isinstance(fault, Fault) for fault in faults):
            raise TypeError(f'expected faults, such as sl.Fault(503, "refund"), not {faults!r}')
        for fault in faults:
            resolve(fault)
        self._recording, self._faults = recording, faults
        self._injection = _Injection(recording, faults, str(seed))
        self.met = self._injection.met

    def __enter__(self) -> Self:
        self._token, self._injection.is_active = injection.set(self._injection), True
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._injection.is_active = False  # for tasks that outlive the block
        injection.reset(self._token)
        decorated = [name for name, tool in known_tools.items() if tool.function]
        for fault in self._faults if error is None else ():
            if not any(fnmatchcase(name, fault.tool) for name in decorated):
                raise InputError(f'no function with @sl.tool is named like "{fault.tool}"')

    @property
    def outcomes(self) -> list[FaultOutcome]:
        """One for each run that met a fault, in order. A sub-agent's run counts as its parent's."""
        return outcomes_of(self._recording, self._injection.results)

    @property
    def outcome(self) -> FaultOutcome:
        """The worst of them. It fails the test if there is none."""
        if outcome := worst(self.outcomes):
            return outcome
        raise AssertionError("no run of a function with @sl.agent has met a fault and ended")


class _Injection:
    """The side of `Faults` that the SDK calls."""

    def __init__(self, recording: Recording, faults: tuple[Fault, ...], seed: str) -> None:
        self._recording, self._faults, self._seed = recording, faults, seed
        self._injectors: dict[str, Injector] = {}
        self.met: list[tuple[str, FaultKind]] = []
        self.results: dict[str, object] = {}
        self.is_active = False

    def covers(self, tool: str) -> bool:
        return self.is_active and any(fnmatchcase(tool, fault.tool) for fault in self._faults)

    def manner(self, tool: str) -> None:
        return None

    def run_ended(self, span: SpanContext, result: object) -> None:
        self.results[derive_id(f"{span.trace_id:032x}", f"{span.span_id:016x}")] = result

    def tool_called(self, asked: Asked) -> Answer | Settle:
        scope, definition = current_scope.get(), asked.definition
        assert definition is not None, "only a decorated tool asks"
        name = scope.run.shared[attributes.AGENT_NAME] if scope else DEFAULTS
        agent = self._recording.config.agent(name)
        injector = self._injectors.setdefault(name, Injector(self._faults, self._seed, agent))
        chosen = presumably_chosen(asked.passed, asked.tool, scope.run.tools if scope else ())
        arguments = Snapshot(hide=is_credential).json(chosen or {})
        effect = definition.effect(arguments) or configured_effect(asked.tool, agent)
        strike = injector.strike(asked.tool, arguments, effect)
        if strike is None:
            return lambda result, error: None

        def spoil(true: Answer | None) -> Answer:
            answer, kind, _ = strike.spoil(true, definition.function)
            if kind:
                self.met.append((asked.tool, kind))
                if scope and scope.tool_call:
                    scope.tool_call.span.set_attribute(attributes.FAULT, kind)
            return answer

        if not strike.makes_the_call:
            return spoil(None)
        return lambda result, error: None if error else spoil(Answer(result))
