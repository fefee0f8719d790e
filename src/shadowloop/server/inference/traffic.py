"""A bounded sample of an agent's traffic, arranged by tool and by conversation."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shadowloop.formats import chat
from shadowloop.formats.values import fields, parse_json, text
from shadowloop.records.messages import Api
from shadowloop.records.privacy import contains_mask
from shadowloop.records.runs import Effect, Run, ToolCall
from shadowloop.rules.masking.masker import fully_masked
from shadowloop.server.analytics.queries import Queries, with_tables
from shadowloop.server.candidates.requests import load_whole_runs
from shadowloop.server.pipeline.assembler import locate_traces
from shadowloop.server.pipeline.traces import Trace, load_traces
from shadowloop.server.pipeline.warehouse import Warehouse

SAMPLE_LIMITS = {"conversations": 1000, "steps": 20_000, "tokens": 200_000_000}
"""The most that is read of one agent. The tokens bound the size of the prompts."""

_RUNS_WITH_PROMPTS = 20
_MAX_NAME_CHARS = 200
_HOME_FOLDER = re.compile(r"[/\\](?:Users|home)[/\\]")  # Some frameworks name a tool after a path.
_SQL = Queries("shadowloop.server.inference")


@dataclass
class SampledCall:
    """A tool call, with its parsed arguments and its run."""

    call: ToolCall
    arguments: Mapping[str, Any]
    run: Run


@dataclass
class Tool:
    """All that the sample shows of one tool. Versions of the agent may define it differently."""

    name: str
    calls: list[SampledCall] = field(default_factory=list)
    descriptions: set[str] = field(default_factory=set)
    schemas: list[Mapping[str, Any]] = field(default_factory=list)
    declared_effects: set[Effect] = field(default_factory=set)
    """The effects that the SDK declared for the tool as a whole, and not for one call."""
    read_only_hints: set[bool] = field(default_factory=set)

    @property
    def properties(self) -> Iterator[tuple[str, Mapping[str, Any]]]:
        """The name and the schema of each defined argument."""
        for schema in self.schemas:
            for name, inner in fields(schema.get("properties")).items():
                yield name, fields(inner)


@dataclass(frozen=True)
class Traffic:
    """The sample of one agent."""

    agent: str
    tools: Mapping[str, Tool]
    conversations: Sequence[Sequence[SampledCall]]
    """The calls of each conversation, in order."""
    model: str | None
    """The model of most steps in the newest runs."""
    api: Api | None

    @classmethod
    def of(cls, agent: str, runs: Sequence[Run]) -> "Traffic":
        """Return the sample that these runs make. Each conversation's runs must be in order."""
        tools: dict[str, Tool] = {}

        def tool(name: str) -> Tool:
            return tools.setdefault(name, Tool(name))

        conversations: dict[str, list[SampledCall]] = defaultdict(list)
        for run in runs:
            calls = conversations[run.conversation_key]
            for call in run.calls:
                calls.append(SampledCall(call, fields(parse_json(call.arguments)), run))
                tool(call.tool).calls.append(calls[-1])
            for name, effect in run.declared_effects.items():
                tool(name).declared_effects.add(effect)
            for name, hint in run.read_only_hints.items():
                tool(name).read_only_hints.add(hint)
        for definition in _definitions(runs):
            defined = tool(definition["name"])
            defined.descriptions.update(filter(None, [text(definition.get("description"))]))
            if (schema := fields(definition.get("parameters"))) not in defined.schemas:
                defined.schemas.append(schema)
            if "annotations" in definition:
                defined.read_only_hints.add(definition["annotations"]["readOnlyHint"])

        models = Counter(
            (step.model, step.prompt.api if step.prompt else None)
            for run in _newest(run for run in runs if any(step.model for step in run.steps))
            for step in run.steps
            if step.model and not step.in_tool
        )
        model, api = max(models, key=models.__getitem__, default=(None, None))
        return cls(agent, dict(sorted(tools.items())), list(conversations.values()), model, api)


def read_traffic(warehouse: Warehouse, agent: str) -> Traffic:
    """Return a sample of an agent's recorded runs, as they were before any setting applied."""
    sample = with_tables(
        warehouse,
        ["runs", "tool_calls"],
        lambda connection: _SQL.rows(connection, "sample", agent=agent, **SAMPLE_LIMITS),
    )
    traces: dict[str, Trace] = {}
    load_traces(warehouse, locate_traces(warehouse, {row["trace_id"] for row in sample}), traces)
    loaded = {run.run_id: run for trace in traces.values() for run in trace.runs}
    runs = [loaded[row["run_id"]] for row in sample if row["run_id"] in loaded]

    # Only a whole prompt names its API. Prompts are large, so few are loaded.
    newest = _newest(run for run in runs if any(step.model for step in run.steps))
    whole = load_whole_runs(warehouse, {run.trace_id for run in newest})
    return Traffic.of(agent, [whole[run.run_id][0] if run.run_id in whole else run for run in runs])


def is_fit_to_write(name: str) -> bool:
    """Return whether a recorded name may go into a file: it holds no secret or personal value."""
    is_text = name.encode(errors="ignore").decode() == name
    is_short = 0 < len(name) <= _MAX_NAME_CHARS
    is_marked = contains_mask(name) or _HOME_FOLDER.search(name)
    return is_text and is_short and not is_marked and fully_masked(name) == name


def _newest(runs: Iterable[Run]) -> list[Run]:
    return sorted(runs, key=lambda run: run.started_ns or run.received_ns)[-_RUNS_WITH_PROMPTS:]


def _definitions(runs: Sequence[Run]) -> Iterator[dict[str, Any]]:
    steps = (step for run in runs for step in run.steps)
    prompts = (prompt for step in steps for prompt in (step.prompt, step.prompt_view) if prompt)
    for offered in dict.fromkeys(prompt.tools for prompt in prompts):
        for definition in chat.parse_tools(parse_json(offered)):
            if definition["type"] == "function" and definition["name"]:
                yield definition
