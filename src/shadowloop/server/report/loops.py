"""Tables and sentences for the loop figures.

The functions take the figures as `--json` prints them: `loops` is one agent's, `part` is a slice,
and `rate`, `fit` and `band` are the records within a slice.
"""

from collections.abc import Callable, Sequence

from shadowloop.records.errors import counted
from shadowloop.server.analytics.cells import (
    UNKNOWN,
    Column,
    DisplayTable,
    dollars,
    figure,
    percent,
    seconds,
    text,
    whole,
)
from shadowloop.server.analytics.loops.slices import Slicing, length_of_time
from shadowloop.server.analytics.queries import Row

NO_LIVE_RUNS = "No live runs in this period. Shadows, replays and operators do not count here."
RELIABILITY = (
    "Reliability per step is the r under which a task of n steps succeeds r^n of the time. "
    "It does not show that length causes failure: hard tasks are longer, and so are lost ones."
)
_MAX_TOOLS = 10
_MAX_SLICES_BY_TOOL = 4


def noun(loops: Row) -> str:
    """Return what the figures are sliced by, such as "version" or a label's name."""
    return Slicing(loops["by"]).noun


def slicings(labels: Sequence[str]) -> list[str]:
    """Return every value that `by` can take, given the agent's labels."""
    return ["version", "model", *(f"label:{name}" for name in labels)]


def slice_name(part: Row) -> str:
    """Return a slice's name, or its kind in brackets if it has no name."""
    return str(part["name"]) if part["kind"] == "named" else f"({part['kind']})"


def parts(loops: Row) -> list[Row]:
    """Return the slices, followed by the whole agent if there are several."""
    return [*loops["slices"], *([loops["overall"]] if len(loops["slices"]) > 1 else [])]


def share(rate: Row) -> str:
    """Return a rate as text such as "12.0% of 50"."""
    return f"{percent(rate['rate'])} of {rate['total']:,}" if rate["total"] else UNKNOWN


def interval(rate: Row) -> str:
    """Return a rate's interval as text such as "6% to 24%"."""
    return f"{rate['low']:.0%} to {rate['high']:.0%}" if rate["total"] else UNKNOWN


def share_and_interval(rate: Row) -> str:
    """Return a rate as text such as "12.0% of 50 (6% to 24%)"."""
    return f"{share(rate)} ({interval(rate)})" if rate["total"] else UNKNOWN


def counts(rate: Row, of: str) -> str:
    """Return a rate as text such as "6 of 50 tasks (6% to 24%)"."""
    if not rate["total"]:
        return f"no {of} to judge"
    return f"{rate['hits']:,} of {counted(rate['total'], of)} ({interval(rate)})"


def near_one(value: float, fit: Row) -> str:
    """Return a figure of `fit`, with enough decimals that 99.97% is not shown as 100.0%."""
    highest = max(bound for bound in (0, fit["low"], fit["per_step"], fit["high"]) if bound < 1)
    places = next((places for places in range(1, 5) if 1 - highest >= 5 * 10 ** -(places + 2)), 5)
    return "100%" if value == 1 else f"{value:.{places}%}"


def per_step(fit: Row | None) -> str:
    """Return the reliability per step, with its interval."""
    return f"{near_one(fit['per_step'], fit)} ({per_step_interval(fit)})" if fit else UNKNOWN


def per_step_interval(fit: Row) -> str:
    """Return the interval of the reliability per step."""
    return f"{near_one(fit['low'], fit)} to {near_one(fit['high'], fit)}"


def depth_name(band: Row) -> str:
    """Return a band of steps or turns as text such as "6-10"."""
    low, high = band["least"], band["most"]
    if low is None:
        return "unknown"
    return f"{low}+" if high is None else str(low) if low == high else f"{low}-{high}"


def window_name(band: Row) -> str:
    """Return a band of the context window as text such as "25-50%"."""
    low, below = band["least"], band["below"]
    if low is None:
        return "unknown"
    if below is None:
        return f"{low:.0%}+"
    return f"{low * 100:.0f}-{below:.0%}" if low else f"<{below:.0%}"


def cost_sentence(loops: Row) -> str:
    """Return what the failures cost, and its projection to a day and a year."""
    costs = loops["overall"]["costs"]
    failures = counted(costs["failures"], "failure")
    if not costs["failures"]:
        return "No task is known to have failed."
    if costs["failures_usd"] is None:
        return f"{failures} of unknown cost: none has a price, and failure_cost_usd is not set."
    made_of = "in model spend"
    if loops["failure_cost_usd"] is not None:
        spend = costs["failure_spend_usd"]
        model = "unknown model spend" if spend is None else f"{dollars(spend)} of model spend"
        made_of = f"({dollars(loops['failure_cost_usd'])} each, and {model})"
    bound = "at least " if costs["priced_failures"] < costs["failures"] else ""
    sentence = f"{failures} cost {bound}{dollars(costs['failures_usd'])} {made_of}."
    if not (projected := costs["projection"]):
        return f"{sentence} No projection: {loops['why_no_projection']}."
    return (
        f"{sentence} At the pace of these {length_of_time(projected['span_s'])}, that is "
        f"{_daily(projected)} a day and {round_dollars(projected['yearly_usd'])} a year."
    )


def fit_sentence(loops: Row) -> str:
    """Return a sentence that names the slices in which the fitted curve explains nothing."""
    unfit = [
        slice_name(part)
        for part in loops["slices"]
        if part["reliability"]
        and not part["reliability"]["beats_flat_rate"]
        and 0 < part["success"]["rate"] < 1
    ]
    return f"In {', '.join(unfit)}, one flat rate explains the outcomes as well." if unfit else ""


def summary(loops: Row) -> DisplayTable:
    """Return the table of each slice's success, reliability, recovery and cost."""
    columns = (
        _slice_column(loops),
        figure("tasks", "tasks"),
        Column("success", lambda part: share_and_interval(part["success"])),
        Column("per step", lambda part: per_step(part["reliability"])),
        Column("tool errors recovered", lambda part: share(part["recovery"]["recovered"])),
        Column("cost a success", lambda part: dollars(part["costs"]["per_success_usd"])),
    )
    overall = loops["overall"]
    task = "one live run"
    if overall["runs"] > overall["tasks"]:
        task = "a conversation's live runs up to a success label, or to its end"
    caption = f"A task is {task}. Intervals are 95%."
    return DisplayTable(f"Loops by {noun(loops)}", columns, parts(loops), caption)


def by_steps(loops: Row) -> DisplayTable:
    """Return the table of success by number of steps, beside what the fitted curve predicts."""
    columns = (
        *_band_columns(loops, "steps", depth_name, "success"),
        figure("r^n", "implied", percent),
    )
    caption = f"{RELIABILITY} {fit_sentence(loops)}".strip()
    return DisplayTable("Success by step count", columns, _rows(loops, "by_steps"), caption)


def by_turns(loops: Row) -> DisplayTable:
    """Return the table of success by number of turns."""
    columns = _band_columns(loops, "turns", depth_name, "success")
    caption = "The user's messages in the conversation when the task ended."
    return DisplayTable("Success by turn depth", columns, _rows(loops, "by_turns"), caption)


def by_window_share(loops: Row) -> DisplayTable:
    """Return the table of failure by how full the context window got."""
    columns = _band_columns(loops, "window", window_name, "failure")
    caption = "At the task's fullest step."
    if estimated := loops["overall"]["estimated_shares"]:
        caption += f" Tokens are estimated from the text in {counted(estimated, 'task')}."
    unknown = [band for band in loops["overall"]["by_window_share"] if band["least"] is None]
    if unknown:
        tasks = counted(unknown[0]["failure"]["total"], "task")
        caption += f" It is unknown in {tasks}: breaker.context_window_tokens sets a window."
    title = "Failure by share of the context window"
    return DisplayTable(title, columns, _rows(loops, "by_window_share"), caption)


def recovery(loops: Row) -> DisplayTable:
    """Return the table of recovery and success after a tool error."""
    columns = (
        _slice_column(loops),
        Column("errors recovered", lambda part: share_and_interval(part["recovery"]["recovered"])),
        Column(
            "success after an error",
            lambda part: share_and_interval(part["recovery"]["success_after_error"]),
        ),
        Column("success with none", lambda part: share_and_interval(part["success_without_error"])),
    )
    caption = "An error is recovered if the same tool works later in the task."
    rows = parts(loops) if loops["overall"]["by_tool"] else []
    return DisplayTable("Recovery after a tool error", columns, rows, caption)


def recovery_by_tool(loops: Row) -> DisplayTable:
    """Return the table of recovery and retries for the tools with most errors."""
    tools = loops["overall"]["by_tool"]
    shown = [row["tool"] for row in tools[:_MAX_TOOLS]]
    sliced = loops["slices"] if len(loops["slices"]) <= _MAX_SLICES_BY_TOOL else [loops["overall"]]
    rows = [{**part, **row} for part in sliced for row in part["by_tool"] if row["tool"] in shown]
    columns = (
        text("tool", "tool"),
        _slice_column(loops),
        Column("errors recovered", lambda row: share_and_interval(row["recovered"])),
        Column("success after", lambda row: share(row["success_after_error"])),
        *_retry_columns("retries", lambda row: row["retries"]),
    )
    caption = f"The {_MAX_TOOLS} tools with most errors." if tools[_MAX_TOOLS:] else ""
    rows.sort(key=lambda row: shown.index(row["tool"]))
    return DisplayTable("Recovery by tool", columns, rows, caption)


def retries(loops: Row) -> DisplayTable:
    """Return the table of the time and money spent on retries."""
    tool_retries, *spent = _retry_columns("tool retries", lambda part: part["recovery"]["retries"])
    columns = (
        _slice_column(loops),
        tool_retries,
        Column("unchanged", lambda part: whole(part["recovery"]["unchanged_retries"])),
        *spent,
        *_retry_columns("model retries", lambda part: part["model_retries"]),
    )
    overall = loops["overall"]
    any_made = overall["recovery"]["retries"]["retries"] or overall["model_retries"]["retries"]
    caption = (
        "A tool's retry includes the model call that asked for it. "
        "Retries inside a model's client are not recorded."
    )
    return DisplayTable("Spent on retries", columns, parts(loops) if any_made else [], caption)


def costs(loops: Row) -> DisplayTable:
    """Return the table of what successes and failures cost, with projections if there are any."""

    def column(title: str, key: str, show: Callable[[float | None], str] = dollars) -> Column:
        return Column(title, lambda part: show(part["costs"][key]))

    def projected(title: str, show: Callable[[Row], str]) -> Column:
        def cell(part: Row) -> str:
            return show(projection) if (projection := part["costs"]["projection"]) else UNKNOWN

        return Column(title, cell)

    columns = [
        _slice_column(loops),
        column("model spend", "spend_usd"),
        column("a success", "per_success_usd"),
        column("failures", "failures", whole),
        column("their cost", "failures_usd"),
    ]
    if loops["overall"]["costs"]["projection"]:
        columns.append(projected("a day", _daily))
        columns.append(
            projected("a year", lambda projection: round_dollars(projection["yearly_usd"]))
        )
    known = loops["overall"]["costs"]
    rows = parts(loops) if known["priced_tasks"] or known["failures_usd"] else []
    caption = "The cost of a success includes what was spent on the failures."
    return DisplayTable("Cost of successes and failures", columns, rows, caption)


def _rows(loops: Row, name: str) -> list[Row]:
    return [{**part, **row} for part in loops["slices"] for row in part[name]]


def _slice_column(loops: Row) -> Column:
    return Column(noun(loops), slice_name, is_text=True)


def _band_columns(
    loops: Row, title: str, name: Callable[[Row], str], rate: str
) -> tuple[Column, ...]:
    return (
        _slice_column(loops),
        Column(title, name),
        Column("tasks", lambda row: whole(row[rate]["total"])),
        Column(rate, lambda row: percent(row[rate]["rate"])),
        Column("95% interval", lambda row: interval(row[rate])),
    )


def _retry_columns(title: str, of: Callable[[Row], Row]) -> tuple[Column, ...]:
    def spent(row: Row, known: str, shown: str) -> str:
        if not of(row)["retries"]:
            return UNKNOWN
        return f"at least {shown}" if 0 < of(row)[known] < of(row)["retries"] else shown

    return (
        Column(title, lambda row: whole(of(row)["retries"])),
        Column("time", lambda row: spent(row, "timed", seconds(of(row)["time_s"]))),
        Column("cost", lambda row: spent(row, "priced", dollars(of(row)["cost_usd"]))),
    )


def _daily(projected: Row) -> str:
    daily = round_dollars(projected["daily_usd"])
    if projected["daily_low_usd"] is None:
        return daily
    low, high = (round_dollars(projected[end]) for end in ("daily_low_usd", "daily_high_usd"))
    return f"{daily} ({low} to {high})"


def round_dollars(value: float) -> str:
    """Return a projected amount rounded to three digits, which is all the precision it has."""
    if value >= 100:
        return f"${float(f'{value:.3g}'):,.0f}"
    return f"${value:.2f}" if value >= 0.01 else dollars(value)
