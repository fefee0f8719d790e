"""Prints reports and verdicts in the terminal. Recorded text is never taken as markup."""

import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import asdict

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from shadowloop.server.analytics import cells
from shadowloop.server.analytics.loops.figures import Loops
from shadowloop.server.analytics.queries import Row
from shadowloop.server.cli.options import printable
from shadowloop.server.gate import wording
from shadowloop.server.gate.results import GateResult
from shadowloop.server.report import agents, loops, operators, pairs
from shadowloop.server.report.query import Report

_PIPE_WIDTH = 200
_MAX_EXAMPLES = 3
_MAX_REASONS = 4
_MORE_ON_LOOPS = "`report --loops` has success by length, recovery by tool and retries."
_VERDICT_COLOURS = {"promote": "green", "hold": "yellow", "reject": "red"}

EXIT_STATUS = {"promote": 0, "reject": 1, "hold": 3}

LIMIT_TITLES = (
    "limit",
    "status",
    "estimate",
    "low",
    "high",
    "promote below",
    "reject above",
    "count",
)


def console() -> Console:
    """Return a console that prints text as it is, and is wide when its output is piped."""
    output = Console(highlight=False, markup=False, emoji=False)
    if not output.is_terminal:
        output.width = _PIPE_WIDTH
    return output


def grid(titles: Sequence[str], is_text: Sequence[bool], rows: Iterable[Sequence[str]]) -> Table:
    """Return a plain table. Columns of text are aligned left, and the others right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for title, left in zip(titles, is_text, strict=True):
        table.add_column(
            Text(printable(title)), justify="left" if left else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table


class Printer:
    """Base class for printing lines and tables with control characters escaped."""

    def __init__(self) -> None:
        self._console = console()

    def _print_table(self, table: cells.DisplayTable) -> None:
        if not table.rows:
            return
        columns = table.columns
        rows = ([column.cell(row) for column in columns] for row in table.rows)
        self._print_line(table.title, "bold")
        self._console.print(
            grid([column.title for column in columns], [column.is_text for column in columns], rows)
        )
        self._print_line(f"{table.caption}\n" if table.caption else "", "dim")

    def _print_line(self, text: str, style: str = "") -> None:
        self._console.print(Text(printable(text), style))

    def _print_indented(self, lines: Iterable[str]) -> None:
        """Print each line with a hanging indent. Words stay whole, so that a link can be copied."""
        wrapper = textwrap.TextWrapper(
            self._console.width, "  ", "    ", break_long_words=False, break_on_hyphens=False
        )
        for line in lines:
            self._print_line(wrapper.fill(printable(line)))


def verdict_lines(result: Row, max_reasons: int | None = None) -> list[str]:
    """Return the gate's answer in words, from its JSON."""
    lines = [result["summary"], *(f"- {reason}" for reason in result["reasons"][1:max_reasons])]
    lines += [f"Not checked: {what}" for what in result["not_checked"]]
    return [*lines, f"Next: {result['next_step']}"] if result["next_step"] else lines


class ReportPrinter(Printer):
    """Prints the report, the loop figures and verdicts."""

    def print(self, report: Report) -> None:
        nested = report.nested()
        for agent in nested["agents"]:
            self._print_agent(agent)
        if not nested["agents"]:
            self._print_line(agents.NO_RUNS)
        for note in report.notes:
            self._print_line(f"Note: {note}", "yellow")

    def print_verdict(self, result: Row, max_reasons: int = _MAX_REASONS) -> None:
        """Print what to do, why, what was not checked and the next step. `result` is its JSON."""
        verdict = result["verdict"]
        self._print_line(f"{verdict}: {result['candidate']}", f"bold {_VERDICT_COLOURS[verdict]}")
        self._print_indented(verdict_lines(result, max_reasons))
        self._print_line("")

    def print_loops(self, agents_loops: Sequence[Loops]) -> None:
        for figures in map(asdict, agents_loops):
            self._print_line(f"{figures['agent']}\n", "bold underline")
            self._print_loop_summary(figures)
            for table in (
                loops.by_steps,
                loops.by_turns,
                loops.by_window_share,
                loops.recovery,
                loops.recovery_by_tool,
                loops.retries,
                loops.costs,
            ):
                self._print_table(table(figures))
        if not agents_loops:
            self._print_line(loops.NO_LIVE_RUNS)

    def _print_loop_summary(self, figures: Row, *more: str) -> None:
        self._print_table(loops.summary(figures))
        self._print_line(loops.cost_sentence(figures))
        self._print_line("".join(f"{note}\n" for note in (*figures["notes"], *more)), "dim")

    def _print_agent(self, agent: Row) -> None:
        self._print_line(f"{agent['agent']}: {agents.summary(agent)}\n", "bold underline")
        for result in agent["verdicts"]:
            self.print_verdict(result)
        for pair in agent["divergence"]:
            self._print_line(pairs.headline(pair), "bold")
            for sentence in pairs.qualifications(pair):
                self._print_line(f"  {sentence}")
            kinds = (f"{kind} {count:,}" for kind, count in pairs.kinds(pair).items())
            self._print_line(f"  {', '.join(kinds)}\n")
        if not agent["divergence"]:
            self._print_line(f"{pairs.NOTHING_COMPARED}\n")
        self._print_table(agents.side_effects(agent))
        self._print_table(agents.versions(agent))
        self._print_table(agents.pass_k(agent))
        if agent["loops"]:
            self._print_loop_summary(agent["loops"], _MORE_ON_LOOPS)
        for compared in agent["operators"]:
            self._print_operators(compared)
        for position, pair in enumerate(agent["divergence"]):
            if not pair["is_control"] or position == 0:
                self._print_pair(pair)
        if not agent["trips"]:
            self._print_line("No breaker trips.\n")
        for table in (
            agents.trips,
            agents.assertions,
            agents.context_by_step,
            agents.context_by_tool,
            agents.latency,
        ):
            self._print_table(table(agent))

    def _print_operators(self, compared: Row) -> None:
        self._print_line(operators.headline(compared), "bold cyan")
        self._print_line(f"{operators.beside(compared)}\n", "dim")
        self._print_table(operators.confusion(compared))
        self._print_table(operators.never_done(compared))

    def _print_pair(self, pair: Row) -> None:
        self._print_line(pairs.title(pair), "bold cyan")
        self._print_line(f"{pairs.beside(pair)}\n", "dim")
        for table in (pairs.patterns, pairs.by_tool, pairs.by_turn, pairs.same_steps):
            self._print_table(table(pair))
        if pair["examples"]:
            self._print_line("Worst examples", "bold")
        for example in pair["examples"][:_MAX_EXAMPLES]:
            self._print_line(f"{example['kind']} in {pairs.example_place(example)}")
            missed, extra = pairs.example_sides(example, pair["mode"])
            for sign, name, calls, colour in (
                ("-", pair["reference"], missed, "red"),
                ("+", pair["candidate"], extra, "green"),
            ):
                for call in calls[:_MAX_EXAMPLES]:
                    line = " ".join(call.split())
                    self._print_line(
                        f"  {sign} {name}: {line[:160]}{'...' if line[160:] else ''}", colour
                    )
                if calls[_MAX_EXAMPLES:]:
                    self._print_line(f"  {sign} and {len(calls) - _MAX_EXAMPLES} more", colour)
        self._print_line("")


def print_result(result: GateResult) -> None:
    """Print the answer in words, and then the figures."""
    print(printable("\n".join((*verdict_lines(result.as_json()), "", verdict_heading(result)))))
    if rows := limit_rows(result):
        is_text = [title in LIMIT_TITLES[:2] for title in LIMIT_TITLES]
        console().print(grid(LIMIT_TITLES, is_text, rows))


def verdict_heading(result: GateResult) -> str:
    """Return the verdict, followed by what it is about."""
    target = result.subject
    against = f" against {target.reference}" if target.reference else ""
    basis = f", on {target.basis}" if target.basis else ""
    return f"{result.verdict}: {target.candidate}{against} for {target.agent}{basis}"


def limit_rows(result: GateResult) -> list[list[str]]:
    """Return the cells of each limit that has data, in the order of `LIMIT_TITLES`."""
    rows = []
    for limit in (limit for limit in result.limits if limit.status != "no_data"):
        figures = (limit.estimate, limit.low, limit.high, limit.promote_below, limit.reject_above)
        cells = [wording.figure(limit, value) for value in figures]
        rows.append([wording.title(limit), limit.status, *cells, f"{limit.conversations:,}"])
        if reviewed := limit.as_reviewed:
            estimate, count = wording.reviewed_range(reviewed), f"{reviewed.reviews:,}"
            bounds = [wording.figure(limit, value) for value in (reviewed.low, reviewed.high)]
            rows.append(["  worse, by reviews", "", estimate, *bounds, "", "", count])
    return rows
