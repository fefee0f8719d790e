"""The report's figures in words and tables, for the terminal and the page alike."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from shadowloop.analytics.queries import Row
from shadowloop.records.words import counted

UNKNOWN = "-"
NO_RUNS = (
    "No runs yet. Send spans to `shadowloop serve`, import transcripts, or try `shadowloop demo`."
)
NOTHING_COMPARED = (
    "Nothing to compare yet: add a candidate, or record another trial of the same cases."
)
KINDS = {
    "same": "the same calls",
    "arguments": "the same tools, other arguments",
    "tool": "other tools",
    "action": "only one side acted",
    "failed": "no answer",
}


@dataclass(frozen=True)
class Column:
    title: str
    cell: Callable[[Row], str]
    is_text: bool = False


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[Column]
    rows: Sequence[Row]
    caption: str = ""


def whole(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:,.0f}"


def percent(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:.1%}"


def seconds(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    if value < 1:
        return f"{value * 1000:.{1 if value < 0.01 else 0}f} ms"
    return f"{value:,.{2 if value < 100 else 0}f} s"


def dollars(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    return (
        f"${value:,.2f}" if value >= 1 or value == 0 else f"${value:.{4 if value >= 0.001 else 6}f}"
    )


def moment(iso_time: str) -> str:
    return f"{datetime.fromisoformat(iso_time).astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def version_name(row: Row) -> str:
    version, source = str(row["version"]), row["source"]
    return version if source in ("live", version) else f"{version} ({source})"


def call_text(call: Row) -> str:
    return f"{call['tool']} {json.dumps(call['arguments'], ensure_ascii=False)}".encode(
        errors="replace"
    ).decode()


def agent_summary(agent: Row) -> str:
    incomplete = f" ({agent['incomplete_runs']:,} incomplete)" if agent["incomplete_runs"] else ""
    return f"{counted(agent['runs'], 'run')}{incomplete}, reference {agent['reference']}"


def headline(pair: Row) -> str:
    unit = "step" if pair["mode"] == "step" else "trial"
    other = "itself" if pair["is_control"] else pair["reference"]
    return (
        f"{pair['candidate']} differs from {other} on {percent(pair['rate'])} of "
        f"{counted(pair['pairs'], unit)} "
        f"(95% interval {percent(pair['low'])} to {percent(pair['high'])})"
    )


def against_floor(pair: Row) -> str:
    if pair["is_control"]:
        return "This is the noise floor."
    if pair["noise_floor"] is None:
        how = (
            f'a candidate named "{pair["reference"]}"'
            if pair["mode"] == "step"
            else "a second trial"
        )
        return f"No noise floor yet: {how} of the reference would measure it."
    floor = (
        f"the noise floor of {percent(pair['noise_floor'])} "
        f"({percent(pair['noise_floor_low'])} to {percent(pair['noise_floor_high'])})"
    )
    if pair["low"] > pair["noise_floor_high"]:
        return f"That is clearly above {floor}."
    if pair["high"] < pair["noise_floor_low"]:
        return f"That is clearly below {floor}."
    return f"The interval overlaps {floor}."


def beside(pair: Row) -> str:
    if pair["mode"] == "step":
        writes = counted(pair["diverged_on_writes"], "step")
        return f"Tool calls chosen from the same context. A write differs in {writes}."
    return (
        f"Successful writes of whole trials. The path of tools differs in {pair['other_path']:,}, "
        f"and only one side handed off in {pair['other_handoff']:,}."
    )


def example_sides(example: Row, mode: str) -> tuple[list[str], list[str]]:
    """What only the reference did, and what only the candidate did."""
    nothing = "(replied)" if mode == "step" and example["kind"] == "action" else "(nothing more)"
    missed = [call_text(call) for call in example["missed"]] or [nothing]
    extra = [call_text(call) for call in example["extra"]]
    if example["kind"] == "failed":
        return missed, [f"(no answer: {example['error'] or 'the run failed'})"]
    return missed, extra or [f"{nothing} {example['reply'] or ''}".strip()]


def _text(title: str, key: str) -> Column:
    return Column(title, lambda row: str(row[key] or ""), is_text=True)


def _figure(title: str, key: str, show: Callable[[float | None], str] = whole) -> Column:
    return Column(title, lambda row: show(row[key]))


_VERSION = Column("version", version_name, is_text=True)
_RATES = (
    _figure("pairs", "pairs"),
    _figure("differ", "diverged"),
    _figure("rate", "rate", percent),
    _figure("noise floor", "noise_floor", percent),
)


def by_tool(pair: Row) -> Table:
    return Table("By tool", (_text("tool", "tool"), *_RATES), pair["by_tool"][:10])


def by_turn(pair: Row) -> Table:
    title = "turn" if pair["mode"] == "step" else "turns taken"
    return Table("By turn depth", (_text(title, "turns"), *_RATES), pair["by_turn"])


def same_steps(pair: Row) -> Table:
    columns = (
        Column("version", lambda row: pair[row["side"]], is_text=True),
        _figure("model p50", "model_p50_s", seconds),
        _figure("p95", "model_p95_s", seconds),
        _figure("p99", "model_p99_s", seconds),
        _figure("tokens in", "input_tokens_per_step"),
        _figure("out", "output_tokens_per_step"),
        _figure("cost a step", "cost_per_step_usd", dollars),
    )
    return Table("Side by side, on the steps that both answered", columns, pair["same_steps"])


def versions(agent: Row) -> Table:
    columns = (
        _VERSION,
        _figure("runs", "runs"),
        _figure("success", "success_rate", percent),
        _figure("errors", "errors"),
        _figure("trips", "tripped_runs"),
        Column("steps a run", lambda row: f"{row['steps_per_run']:.1f}"),
        _figure("tool calls", "tool_calls"),
        _figure("failed calls", "failed_tool_calls"),
        _figure("cost a run", "cost_per_run_usd", dollars),
        _figure("cost", "cost_usd", dollars),
    )
    partly = [row for row in agent["versions"] if 0 < row["priced_runs"] < row["runs"]]
    caption = "Cost leaves out runs with no usage or no known price." if partly else ""
    return Table("Versions side by side", columns, agent["versions"], caption)


def context_by_step(agent: Row) -> Table:
    """Steps 1, 2, 5, 10, 20, 50 and so on, and the deepest."""
    every = agent["context_by_step"]
    deepest = {version_name(row): row for row in every}.values()
    shown = [
        row for row in every if str(row["step"]).rstrip("0") in ("1", "2", "5") or row in deepest
    ]
    columns = (
        _VERSION,
        _figure("step", "step"),
        _figure("reached", "steps"),
        _figure("p50", "p50_tokens"),
        _figure("p95", "p95_tokens"),
        _figure("largest", "max_tokens"),
    )
    caption = "Steps are counted through the conversation."
    if any(row["estimated"] for row in every):
        caption += " Where no usage was reported, tokens are estimated from the text."
    return Table("Context tokens by step", columns, shown, caption)


def context_by_tool(agent: Row) -> Table:
    columns = (
        _text("tool", "tool"),
        _figure("results", "calls"),
        _figure("tokens added", "tokens"),
        _figure("mean", "mean_tokens"),
        _figure("largest", "max_tokens"),
    )
    title = "Tool results that grew the context most"
    return Table(title, columns, agent["context_by_tool"], "Tokens are estimated from the text.")


def trips(agent: Row) -> Table:
    columns = (
        _text("version", "version"),
        _text("rule", "rule"),
        _figure("runs", "runs"),
        _figure("stopped", "stopped"),
        Column(
            "for example",
            lambda row: f"{row['example']}, run {row['example_run_id']}",
            is_text=True,
        ),
    )
    return Table("Breaker trips", columns, agent["trips"])


def latency(agent: Row) -> Table:
    """Runs and steps, and the ten tools with the longest tails."""
    tools = [row for row in agent["latency"] if row["tool"] is not None]
    slowest = sorted(tools, key=lambda row: -row["p99_s"])[:10]
    columns = (
        Column(
            "of",
            lambda row: row["measure"] if row["tool"] is None else f"tool {row['tool']}",
            is_text=True,
        ),
        _VERSION,
        _figure("count", "count"),
        _figure("p50", "p50_s", seconds),
        _figure("p95", "p95_s", seconds),
        _figure("p99", "p99_s", seconds),
    )
    return Table(
        "Latency", columns, [row for row in agent["latency"] if row["tool"] is None] + slowest
    )
