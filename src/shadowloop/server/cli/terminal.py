"""Reports and verdicts as terminal text. Users' text stays text."""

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
_EXAMPLES = 3
_REASONS = 4
_MORE_ON_LOOPS = "`report --loops` has success by length, recovery by tool and retries."
_VERDICT_COLOURS = {"promote": "green", "hold": "yellow", "reject": "red"}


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


class Printer:
    def __init__(self) -> None:
        self._console = console()

    def _table(self, table: cells.DisplayTable) -> None:
        if not table.rows:
            return
        columns = table.columns
        rows = ([column.cell(row) for column in columns] for row in table.rows)
        self._say(table.title, "bold")
        self._console.print(
            grid([each.title for each in columns], [each.is_text for each in columns], rows)
        )
        self._say(f"{table.caption}\n" if table.caption else "", "dim")

    def _say(self, text: str, style: str = "") -> None:
        self._console.print(Text(printable(text), style))

    def _say_indented(self, lines: Iterable[str]) -> None:
        """Wrap each with a hanging indent. Words stay whole, so that a link can be copied."""
        wrapper = textwrap.TextWrapper(
            self._console.width, "  ", "    ", break_long_words=False, break_on_hyphens=False
        )
        for line in lines:
            self._say(wrapper.fill(printable(line)))


def explained(result: Row, most_reasons: int | None = None) -> list[str]:
    """Return the gate's answer in words, from its JSON."""
    lines = [result["summary"], *(f"- {reason}" for reason in result["reasons"][1:most_reasons])]
    lines += [f"Not checked: {what}" for what in result["not_checked"]]
    return [*lines, f"Next: {result['next_step']}"] if result["next_step"] else lines


class ReportPrinter(Printer):
    def print(self, report: Report) -> None:
        nested = report.nested()
        for agent in nested["agents"]:
            self._agent(agent)
        if not nested["agents"]:
            self._say(agents.NO_RUNS)
        for note in report.notes:
            self._say(f"Note: {note}", "yellow")

    def print_verdict(self, result: Row, most_reasons: int = _REASONS) -> None:
        """Print what to do, why, what was not checked and the next step. `result` is its JSON."""
        verdict = result["verdict"]
        self._say(f"{verdict}: {result['candidate']}", f"bold {_VERDICT_COLOURS[verdict]}")
        self._say_indented(explained(result, most_reasons))
        self._say("")

    def print_loops(self, every: Sequence[Loops]) -> None:
        for figures in map(asdict, every):
            self._say(f"{figures['agent']}\n", "bold underline")
            self._loops(figures)
            for table in (
                loops.by_steps,
                loops.by_turns,
                loops.by_window_share,
                loops.recovery,
                loops.recovery_by_tool,
                loops.retries,
                loops.costs,
            ):
                self._table(table(figures))
        if not every:
            self._say(loops.NO_LIVE_RUNS)

    def _loops(self, figures: Row, *more: str) -> None:
        self._table(loops.summary(figures))
        self._say(loops.cost_sentence(figures))
        self._say("".join(f"{note}\n" for note in (*figures["notes"], *more)), "dim")

    def _agent(self, agent: Row) -> None:
        self._say(f"{agent['agent']}: {agents.summary(agent)}\n", "bold underline")
        for ruling in agent["verdicts"]:
            self.print_verdict(ruling)
        for pair in agent["divergence"]:
            self._say(pairs.headline(pair), "bold")
            for sentence in pairs.qualifications(pair):
                self._say(f"  {sentence}")
            kinds = (f"{kind} {count:,}" for kind, count in pairs.kinds(pair).items())
            self._say(f"  {', '.join(kinds)}\n")
        if not agent["divergence"]:
            self._say(f"{pairs.NOTHING_COMPARED}\n")
        self._table(agents.side_effects(agent))
        self._table(agents.versions(agent))
        self._table(agents.pass_k(agent))
        if agent["loops"]:
            self._loops(agent["loops"], _MORE_ON_LOOPS)
        for compared in agent["operators"]:
            self._operators(compared)
        for position, pair in enumerate(agent["divergence"]):
            if not pair["is_control"] or position == 0:
                self._pair(pair)
        if not agent["trips"]:
            self._say("No breaker trips.\n")
        for table in (
            agents.trips,
            agents.assertions,
            agents.context_by_step,
            agents.context_by_tool,
            agents.latency,
        ):
            self._table(table(agent))

    def _operators(self, compared: Row) -> None:
        self._say(operators.headline(compared), "bold cyan")
        self._say(f"{operators.beside(compared)}\n", "dim")
        self._table(operators.confusion(compared))
        self._table(operators.never_done(compared))

    def _pair(self, pair: Row) -> None:
        self._say(pairs.title(pair), "bold cyan")
        self._say(f"{pairs.beside(pair)}\n", "dim")
        for table in (pairs.patterns, pairs.by_tool, pairs.by_turn, pairs.same_steps):
            self._table(table(pair))
        if pair["examples"]:
            self._say("Worst examples", "bold")
        for example in pair["examples"][:_EXAMPLES]:
            self._say(f"{example['kind']} in {pairs.example_place(example)}")
            missed, extra = pairs.example_sides(example, pair["mode"])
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


EXIT_STATUS = {"promote": 0, "reject": 1, "hold": 3}

_TITLES = ("limit", "status", "estimate", "low", "high", "promote below", "reject above", "count")


def print_result(result: GateResult) -> None:
    """Print the answer in words, and then the figures."""
    target = result.subject
    against = f" against {target.reference}" if target.reference else ""
    basis = f", on {target.basis}" if target.basis else ""
    heading = f"{result.verdict}: {target.candidate}{against} for {target.agent}{basis}"
    print(printable("\n".join((*explained(result.as_json()), "", heading))))

    rows = []
    for limit in (limit for limit in result.limits if limit.status != "no_data"):
        figures = (limit.estimate, limit.low, limit.high, limit.promote_below, limit.reject_above)
        cells = [wording.figure(limit, value) for value in figures]
        rows.append([wording.title(limit), limit.status, *cells, f"{limit.conversations:,}"])
        if reviewed := limit.as_reviewed:
            estimate, count = wording.reviewed_range(reviewed), f"{reviewed.reviews:,}"
            bounds = [wording.figure(limit, value) for value in (reviewed.low, reviewed.high)]
            rows.append(["  worse, by reviews", "", estimate, *bounds, "", "", count])
    if rows:
        console().print(grid(_TITLES, [title in _TITLES[:2] for title in _TITLES], rows))
