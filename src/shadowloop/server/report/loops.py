"""The loop figures in words and tables. They are given as `--json` prints them."""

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
    return Slicing(loops["by"]).noun


def slicings(labels: Sequence[str]) -> list[str]:
    return ["version", "model", *(f"label:{name}" for name in labels)]


def slice_name(part: Row) -> str:
    return str(part["name"]) if part["kind"] == "named" else f"({part['kind']})"


def parts(loops: Row) -> list[Row]:
    """The slices, and then the whole where it differs from them."""
    return [*loops["slices"], *([loops["overall"]] if len(loops["slices"]) > 1 else [])]


def share(rate: Row) -> str:
    return f"{percent(rate['rate'])} of {rate['total']:,}" if rate["total"] else UNKNOWN


def interval(rate: Row) -> str:
    return f"{rate['low']:.0%} to {rate['high']:.0%}" if rate["total"] else UNKNOWN


def share_and_interval(rate: Row) -> str:
    return f"{share(rate)} ({interval(rate)})" if rate["total"] else UNKNOWN


def counts(rate: Row, of: str) -> str:
    if not rate["total"]:
        return f"no {of} to judge"
    return f"{rate['hits']:,} of {counted(rate['total'], of)} ({interval(rate)})"


def near_one(value: float, fit: Row) -> str:
    """A figure of `fit`, with enough places that 99.97% is not shown as 100.0%."""
    highest = max(each for each in (0, fit["low"], fit["per_step"], fit["high"]) if each < 1)
    places = next((places for places in range(1, 5) if 1 - highest >= 5 * 10 ** -(places + 2)), 5)
    return "100%" if value == 1 else f"{value:.{places}%}"


def per_step(fit: Row | None) -> str:
    return f"{near_one(fit['per_step'], fit)} ({per_step_interval(fit)})" if fit else UNKNOWN


def per_step_interval(fit: Row) -> str:
    return f"{near_one(fit['low'], fit)} to {near_one(fit['high'], fit)}"


def depth_name(band: Row) -> str:
    least, most = band["least"], band["most"]
    if least is None:
        return "unknown"
    return f"{least}+" if most is None else str(least) if least == most else f"{least}-{most}"


def window_name(band: Row) -> str:
    least, below = band["least"], band["below"]
    if least is None:
        return "unknown"
    if below is None:
        return f"{least:.0%}+"
    return f"{least * 100:.0f}-{below:.0%}" if least else f"<{below:.0%}"


def cost_sentence(loops: Row) -> str:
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
    said = f"{failures} cost {bound}{dollars(costs['failures_usd'])} {made_of}."
    if not (ahead := costs["projection"]):
        return f"{said} No projection: {loops['why_no_projection']}."
    return (
        f"{said} At the pace of these {length_of_time(ahead['span_s'])}, that is "
        f"{_daily(ahead)} a day and {round_dollars(ahead['yearly_usd'])} a year."
    )


def fit_sentence(loops: Row) -> str:
    """Names the slices in which the curve explains nothing."""
    unfit = [
        slice_name(part)
        for part in loops["slices"]
        if part["reliability"]
        and not part["reliability"]["beats_flat_rate"]
        and 0 < part["success"]["rate"] < 1
    ]
    return f"In {', '.join(unfit)}, one flat rate explains the outcomes as well." if unfit else ""


def summary(loops: Row) -> DisplayTable:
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
    columns = (
        *_band_columns(loops, "steps", depth_name, "success"),
        figure("r^n", "implied", percent),
    )
    caption = f"{RELIABILITY} {fit_sentence(loops)}".strip()
    return DisplayTable("Success by step count", columns, _rows(loops, "by_steps"), caption)


def by_turns(loops: Row) -> DisplayTable:
    columns = _band_columns(loops, "turns", depth_name, "success")
    caption = "The user's messages in the conversation when the task ended."
    return DisplayTable("Success by turn depth", columns, _rows(loops, "by_turns"), caption)


def by_window_share(loops: Row) -> DisplayTable:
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
    def column(title: str, key: str, show: Callable[[float | None], str] = dollars) -> Column:
        return Column(title, lambda part: show(part["costs"][key]))

    def ahead(title: str, show: Callable[[Row], str]) -> Column:
        def cell(part: Row) -> str:
            return show(found) if (found := part["costs"]["projection"]) else UNKNOWN

        return Column(title, cell)

    columns = [
        _slice_column(loops),
        column("model spend", "spend_usd"),
        column("a success", "per_success_usd"),
        column("failures", "failures", whole),
        column("their cost", "failures_usd"),
    ]
    if loops["overall"]["costs"]["projection"]:
        columns.append(ahead("a day", _daily))
        columns.append(ahead("a year", lambda found: round_dollars(found["yearly_usd"])))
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


def _daily(ahead: Row) -> str:
    daily = round_dollars(ahead["daily_usd"])
    if ahead["daily_low_usd"] is None:
        return daily
    low, high = (round_dollars(ahead[end]) for end in ("daily_low_usd", "daily_high_usd"))
    return f"{daily} ({low} to {high})"


def round_dollars(value: float) -> str:
    """A projection is good to three digits at most."""
    if value >= 100:
        return f"${float(f'{value:.3g}'):,.0f}"
    return f"${value:.2f}" if value >= 0.01 else dollars(value)
