"""Prints the findings of `doctor`."""

from shadowloop.records.errors import counted
from shadowloop.server.cli.options import printable
from shadowloop.server.cli.terminal import console, grid
from shadowloop.server.shadowing.doctor import Diagnosis

_NOTHING_ARRIVED = (
    "Nothing has arrived. With `shadowloop serve` running, start the agent with "
    "OTEL_EXPORTER_OTLP_ENDPOINT=http://localhost:4318 "
    "and OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf."
)


def print_diagnosis(diagnosis: Diagnosis) -> None:
    """Print what has arrived, and then each agent's problems with their fixes."""
    lines = [] if diagnosis.sources or diagnosis.agents else [_NOTHING_ARRIVED]
    if diagnosis.sources:
        rows = [
            [row["service"], row["scope"], row["dialect"] or "none known", f"{row['spans']:,}"]
            for row in diagnosis.sources
        ]
        titles = ["service", "instrumentation", "dialect", "spans"]
        console().print(grid(titles, [True, True, True, False], rows))
    for agent in diagnosis.agents:
        lines.append(
            f"\n{agent.agent}: {agent.mirrorable_steps:,} of {counted(agent.steps, 'step')} "
            f"can be mirrored, in its newest {counted(agent.runs, 'run')}"
        )
        for problem in agent.problems:
            lines.append(f"  {problem.what}")
            lines.extend([f"    fix: {problem.fix}"] if problem.fix else [])
        lines.extend(f"  {budget}" for budget in agent.budgets)
    lines.extend(f"\nNote: {note}" for note in diagnosis.notes)
    print(printable("\n".join(lines)))
