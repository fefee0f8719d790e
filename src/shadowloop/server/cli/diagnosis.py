"""Prints the findings of `doctor`."""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from shadowloop.records.errors import ShadowloopError, counted, listed
from shadowloop.server.cli.options import open_warehouse, printable
from shadowloop.server.cli.terminal import console, grid
from shadowloop.server.config.file import load_config
from shadowloop.server.shadowing.doctor import Diagnosis, newest_steps
from shadowloop.server.shadowing.endpoint_check import check_endpoints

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


def print_endpoint_checks(store: str, config: Path | None, *, as_json: bool) -> bool:
    """Try each configured model, print the results, and return whether all of them answered."""
    settings, steps = load_config(config), {}
    with suppress(ShadowloopError):  # The endpoints can be tried before anything is recorded.
        steps = newest_steps(open_warehouse(store, config))
    checks = check_endpoints(settings, steps)
    lines = [] if checks else ["The configuration names no model to try."]
    for check in checks:
        if check.problem:
            lines.append(f"{check.agent}: {check.title} failed: {check.problem}")
        else:
            lines.append(
                f"{check.agent}: {check.title} answered in {check.seconds:.1f} s "
                f"({check.model}, {check.api} API, {check.host})"
            )
        lines.extend([f"    fix: {check.fix}"] if check.fix else [])
        lines.extend([f"    left out: {listed(check.left_out)}"] if check.left_out else [])
    found = {"endpoints": [asdict(check) for check in checks]}
    print(json.dumps(found, indent=2) if as_json else printable("\n".join(lines)))
    return not any(check.problem for check in checks)
