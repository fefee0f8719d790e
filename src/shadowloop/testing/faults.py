"""Injecting faults into the tools that a test calls, and classifying how the agent coped."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from fnmatch import fnmatchcase
from typing import Self

from opentelemetry.trace import SpanContext

from shadowloop.records import attributes
from shadowloop.records.base import derive_id
from shadowloop.records.errors import InputError
from shadowloop.records.events import AssistantMessage, ToolCallEvent
from shadowloop.records.faults import Fault, FaultKind, FaultOutcome
from shadowloop.records.runs import ToolCall
from shadowloop.sdk.candidate.faults import FaultInjector, resolve
from shadowloop.sdk.tracing.interceptor import OnResult, ToolInvocation, ToolOutcome, injection
from shadowloop.sdk.tracing.run import current_scope
from shadowloop.sdk.tracing.snapshots import Snapshot
from shadowloop.sdk.tracing.tools import infer_arguments, is_credential, known_tools
from shadowloop.server.checks.effects import configured_effect
from shadowloop.server.checks.runner import AssertionRunner
from shadowloop.server.comparison.grading import classify, worst
from shadowloop.server.config.root import DEFAULTS, AgentConfig
from shadowloop.testing.recording import Recording, Row

_CALLS = """
    SELECT tool_calls.* FROM tool_calls JOIN runs USING (run_id)
    ORDER BY runs.started_at, run_id, tool_calls.position
"""
_CALL_FIELDS = {field.name for field in fields(ToolCall)}


def outcomes_of(recording: Recording, results: Mapping[str, object]) -> list[FaultOutcome]:
    """Return the outcome of each run that met a fault. `results` has return values by run id."""
    runs = {run.run_id: run for run in recording.runs if run.run_id in results}

    def outermost(run_id: str) -> str:
        while run_id in runs and runs[run_id].parent_run_id in runs:
            run_id = runs[run_id].parent_run_id
        return run_id

    calls: dict[str, list[ToolCall]] = defaultdict(list)
    for row in recording.sql(_CALLS):
        calls[outermost(row.run_id)].append(_as_call(row))
    broken_rules: dict[str, set[str]] = defaultdict(set)
    for finding in recording.findings:
        broken_rules[outermost(finding.run_id)].add(finding.rule)

    def outcome(run: Row) -> FaultOutcome:
        agent, run_calls = recording.config.agent(run.agent), calls[run.run_id]
        rules = broken_rules[run.run_id].union(
            _rules_broken_by(results[run.run_id], run_calls, agent)
        )
        return classify(run_calls, rules, agent, crashed=run.status not in ("ok", "paused"))

    return [outcome(run) for run in runs.values() if any(call.fault for call in calls[run.run_id])]


def _as_call(row: Row) -> ToolCall:
    return ToolCall(**{name: value for name, value in vars(row).items() if name in _CALL_FIELDS})


def _rules_broken_by(
    result: object, calls: Sequence[ToolCall], agent: AgentConfig
) -> Iterator[str]:
    """Return the rules that a run's return value breaks. It may differ from the model's words."""
    checker = AssertionRunner(agent, map(ToolCallEvent, calls))
    for text in result.values() if isinstance(result, dict) else [result]:
        if isinstance(text, str):
            checker.evaluate(AssistantMessage(0, text))
    return (finding.rule for finding in checker.finalize())


class Faults:
    """Injects faults inside its `with` block, in that thread or task and the work that it starts.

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
        """The outcome of each run that met a fault. Sub-agents count with their parent."""
        return outcomes_of(self._recording, self._injection.results)

    @property
    def outcome(self) -> FaultOutcome:
        """The worst outcome. Raises `AssertionError` if no run met a fault."""
        if outcome := worst(self.outcomes):
            return outcome
        raise AssertionError("no run of a function with @sl.agent has met a fault and ended")


class _Injection:
    """The side of `Faults` that the SDK calls."""

    def __init__(self, recording: Recording, faults: tuple[Fault, ...], seed: str) -> None:
        self._recording, self._faults, self._seed = recording, faults, seed
        self._injectors: dict[str, FaultInjector] = {}
        self.met: list[tuple[str, FaultKind]] = []
        self.results: dict[str, object] = {}
        self.is_active = False

    def covers(self, tool: str) -> bool:
        return self.is_active and any(fnmatchcase(tool, fault.tool) for fault in self._faults)

    def return_kind(self, tool: str) -> None:
        return None

    def run_ended(self, span: SpanContext, result: object) -> None:
        self.results[derive_id(f"{span.trace_id:032x}", f"{span.span_id:016x}")] = result

    def tool_called(self, invocation: ToolInvocation) -> ToolOutcome | OnResult:
        scope, definition = current_scope(), invocation.definition
        assert definition is not None, "only a decorated tool asks"
        name = scope.run.shared[attributes.AGENT_NAME] if scope else DEFAULTS
        agent = self._recording.config.agent(name)
        injector = self._injectors.setdefault(name, FaultInjector(self._faults, self._seed, agent))
        chosen = infer_arguments(
            invocation.passed, invocation.tool, scope.run.tools if scope else ()
        )
        arguments = Snapshot(hide=is_credential).json(chosen or {})
        effect = definition.effect(arguments) or configured_effect(invocation.tool, agent)
        fault = injector.draw(invocation.tool, arguments, effect)
        if fault is None:
            return lambda result, error: None

        def inject(real_outcome: ToolOutcome | None) -> ToolOutcome:
            answer, kind, _ = fault.apply(real_outcome, definition.function)
            if kind:
                self.met.append((invocation.tool, kind))
                if scope and scope.tool_call:
                    scope.tool_call.span.set_attribute(attributes.FAULT, kind)
            return answer

        if not fault.executes_tool:
            return inject(None)
        return lambda result, error: None if error else inject(ToolOutcome(result))
