"""What `demo` prints: a short tour of its report, which ends on the verdicts."""

import shlex
from collections.abc import Iterator

from shadowloop.records.errors import counted
from shadowloop.server.analytics.cells import dollars
from shadowloop.server.analytics.queries import Row
from shadowloop.server.cli.options import DEFAULT_STORE
from shadowloop.server.cli.terminal import ReportPrinter
from shadowloop.server.demo.play import CANDIDATES, EQUAL, SCRIPTED
from shadowloop.server.report.query import Report


class DemoPrinter(ReportPrinter):
    """Prints the demo's summary."""

    def print_summary(self, report: Report, store: str, url: str | None) -> None:
        """Print the summary. `url` is the address of the pages, if they are being served."""
        [agent] = report.nested()["agents"]
        self._print_line(SCRIPTED, "dim")
        self._print_line(f"\nThe live agent, {agent['reference']}", "bold")
        self._print_indented(_live_findings(agent))
        self._print_line(
            "\nThe candidates, which were shown the same turns and could change nothing", "bold"
        )
        self._print_indented(_candidates(agent))
        self._print_line("\nTry next", "bold")
        for command in _next_commands(agent["agent"], store, url):
            print(f"  {command}")  # It is not wrapped, so that it can be copied.
        self._print_line("")
        for result in sorted(agent["verdicts"], key=lambda result: result["verdict"] == "promote"):
            self.print_verdict(result, max_reasons=1)


def _live_findings(agent: Row) -> Iterator[str]:
    def live(section: str) -> list[Row]:
        return [row for row in agent[section] if row["source"] == "live"]

    for row in live("versions"):
        yield f"It made {_runs_and_cost(row)}. A run is one turn of a conversation."
    for row in live("trips"):
        yield f"A breaker stopped {counted(row['stopped'], 'runaway loop')}: {row['example']}."
    for row in live("assertions"):
        yield f"In {counted(row['runs'], 'run')}, {row['example']}."


def _candidates(agent: Row) -> Iterator[str]:
    for row in agent["versions"]:
        if what := CANDIDATES.get(row["version"]):
            yield f"{row['version']}, {what}, made {_runs_and_cost(row)}."


def _runs_and_cost(version: Row) -> str:
    return f"{counted(version['runs'], 'run')} at {dollars(version['cost_per_run_usd'])} each"


def _next_commands(agent: str, store: str, url: str | None) -> list[str]:
    option = "" if store == DEFAULT_STORE else f" --store {shlex.quote(store)}"
    return [
        f"Open {url}" if url else f"shadowloop serve{option}   # then open http://localhost:4318",
        f"shadowloop report{option}",
        f"shadowloop gate --agent {agent} --candidate {EQUAL}{option}",
    ]
