"""The report and query results as terminal text. Users' text stays text: no markup, no escapes."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from shadowloop.analytics import display
from shadowloop.analytics.queries import Row
from shadowloop.analytics.report import Report
from shadowloop.cli.terminal_log import printable

_PIPE_WIDTH = 200
_EXAMPLES = 3


def console() -> Console:
    output = Console(highlight=False, markup=False, emoji=False)
    if not output.is_terminal:
        output.width = _PIPE_WIDTH
    return output


def grid(titles: Sequence[str], is_text: Sequence[bool], rows: Iterable[Sequence[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for title, left in zip(titles, is_text, strict=True):
        table.add_column(
            Text(printable(title)), justify="left" if left else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table


class ReportPrinter:
    def __init__(self) -> None:
        self._console = console()

    def print(self, report: Report) -> None:
        nested = report.nested()
        for agent in nested["agents"]:
            self._agent(agent)
        if not nested["agents"]:
            self._say(display.NO_RUNS)
        for note in report.notes:
            self._say(f"Note: {note}", "yellow")

    def _agent(self, agent: Row) -> None:
        self._say(f"{agent['agent']}: {display.agent_summary(agent)}\n", "bold underline")
        for pair in agent["divergence"]:
            self._say(display.headline(pair), "bold")
            self._say(f"  {display.against_floor(pair)}")
            self._say(
                "  "
                + ", ".join(f"{kind} {pairs:,}" for kind, pairs in pair["kinds"].items())
                + "\n"
            )
        if not agent["divergence"]:
            self._say(f"{display.NOTHING_COMPARED}\n")
        self._table(display.versions(agent))
        for position, pair in enumerate(agent["divergence"]):
            if not pair["is_control"] or position == 0:
                self._pair(pair)
        if not agent["trips"]:
            self._say("No breaker trips.\n")
        for table in (
            display.trips,
            display.context_by_step,
            display.context_by_tool,
            display.latency,
        ):
            self._table(table(agent))

    def _pair(self, pair: Row) -> None:
        self._say(
            f"{pair['candidate']} against {pair['reference']}, {pair['mode']} mode", "bold cyan"
        )
        self._say(f"{display.beside(pair)}\n", "dim")
        for table in (display.by_tool, display.by_turn, display.same_steps):
            self._table(table(pair))
        if pair["examples"]:
            self._say("Worst examples", "bold")
        for example in pair["examples"][:_EXAMPLES]:
            where = f", turn {example['turn']}, step {example['step']}" if example["step"] else ""
            self._say(f"{example['kind']} in case {example['case_id']}{where}")
            missed, extra = display.example_sides(example, pair["mode"])
            for sign, name, calls, colour in (
                ("-", pair["reference"], missed, "red"),
                ("+", pair["candidate"], extra, "green"),
            ):
                for call in calls[:_EXAMPLES]:
                    line = " ".join(call.split())
                    self._say(f"  {sign} {name}: {line[:160]}{'...' if line[160:] else ''}", colour)
                if calls[_EXAMPLES:]:
                    self._say(f"  {sign} and {len(calls) - _EXAMPLES} more", colour)
        self._say("")

    def _table(self, table: display.Table) -> None:
        if not table.rows:
            return
        columns = table.columns
        cells = ([column.cell(row) for column in columns] for row in table.rows)
        self._say(table.title, "bold")
        self._console.print(
            grid([each.title for each in columns], [each.is_text for each in columns], cells)
        )
        self._say(f"{table.caption}\n" if table.caption else "", "dim")

    def _say(self, text: str, style: str = "") -> None:
        self._console.print(Text(printable(text), style))
