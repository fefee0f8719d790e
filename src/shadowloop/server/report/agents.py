"""Tables of one agent's own figures: versions, context, trips, assertions and latency.

Each function takes one of the `agents` in the report's JSON.
"""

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
    version_name,
)
from shadowloop.server.analytics.queries import Row
from shadowloop.server.stats.labels import are_complaints

NO_RUNS = (
    "No runs yet. Send spans to `shadowloop serve`, import transcripts, or try `shadowloop demo`."
)
_ATTEMPTS = {
    "blocked_connection": "a connection",
    "blocked_write": "writing a file",
    "hosted_tool": "a hosted tool",
}
_VERSION = Column("version", version_name, is_text=True)
_EXAMPLE = Column(
    "for example", lambda row: f"{row['example']}, run {row['example_run_id']}", is_text=True
)


def summary(agent: Row) -> str:
    """Return a line with the agent's number of runs and its reference."""
    incomplete = f" ({agent['incomplete_runs']:,} incomplete)" if agent["incomplete_runs"] else ""
    return f"{counted(agent['runs'], 'run')}{incomplete}, reference {agent['reference']}"


def versions(agent: Row) -> DisplayTable:
    """Return the table of each version's runs, success, errors and cost."""
    columns = (
        _VERSION,
        figure("runs", "runs"),
        Column("success", _success),
        figure("errors", "errors"),
        figure("trips", "tripped_runs"),
        Column("steps a run", _steps_per_run),
        figure("tool calls", "tool_calls"),
        figure("failed calls", "failed_tool_calls"),
        figure("cost a run", "cost_per_run_usd", dollars),
        Column("cost", _total_cost),
    )
    partly = [row for row in agent["versions"] if 0 < row["priced_runs"] < row["runs"]]
    caption = "Cost leaves out runs with no usage or no known price." if partly else ""
    return DisplayTable("Versions side by side", columns, agent["versions"], caption)


def _success(row: Row) -> str:
    """Return the rate of success, or only the failures where nothing else gets a label."""
    failed = round(row["labelled_runs"] * (1 - (row["success_rate"] or 0)))
    if are_complaints(failed, row["labelled_runs"], row["runs"]):
        return f"{failed:,} failed"
    return percent(row["success_rate"])


def _total_cost(row: Row) -> str:
    is_partial = 0 < row["priced_runs"] < row["runs"]
    return f"{'at least ' if is_partial else ''}{dollars(row['cost_usd'])}"


def _steps_per_run(row: Row) -> str:
    """Return the mean number of steps, which is unknown for an operator's list of actions."""
    is_a_list = row["source"] == "human" and not row["steps"]
    return UNKNOWN if is_a_list else f"{row['steps_per_run']:.1f}"


def pass_k(agent: Row) -> DisplayTable:
    """Return the table of pass^k, for the versions that repeat their cases."""
    columns = (
        _VERSION,
        figure("k", "k"),
        figure("cases", "cases"),
        Column("pass^k", lambda row: f"{row['pass_k']:.3f}"),
        Column("95% interval", lambda row: f"{row['low']:.3f} to {row['high']:.3f}"),
    )
    caption = (
        "The chance that k trials of a case all succeed, averaged over the cases that have k"
        " trials with a success label."
    )
    return DisplayTable("Reliability over repeated trials", columns, agent["pass_k"], caption)


def context_by_step(agent: Row) -> DisplayTable:
    """Return the context's size at steps 1, 2, 5, 10, 20, 50 and so on, and at the deepest."""
    rows = agent["context_by_step"]
    deepest = {version_name(row): row for row in rows}.values()
    shown = [
        row for row in rows if str(row["step"]).rstrip("0") in ("1", "2", "5") or row in deepest
    ]
    columns = (
        _VERSION,
        figure("step", "step"),
        figure("reached", "steps"),
        figure("p50", "p50_tokens"),
        figure("p95", "p95_tokens"),
        figure("largest", "max_tokens"),
    )
    caption = "Steps are counted through the conversation."
    if any(row["estimated"] for row in rows):
        caption += " Where no usage was reported, tokens are estimated from the text."
    return DisplayTable("Context tokens by step", columns, shown, caption)


def context_by_tool(agent: Row) -> DisplayTable:
    """Return the table of the tools whose results added most to the context."""
    columns = (
        text("tool", "tool"),
        figure("results", "calls"),
        figure("tokens added", "tokens"),
        figure("mean", "mean_tokens"),
        figure("largest", "max_tokens"),
    )
    title = "Tool results that grew the context most"
    return DisplayTable(
        title, columns, agent["context_by_tool"], "Tokens are estimated from the text."
    )


def trips(agent: Row) -> DisplayTable:
    """Return the table of breaker trips, by version and rule."""
    columns = (
        _VERSION,
        text("rule", "rule"),
        figure("runs", "runs"),
        figure("stopped", "stopped"),
        _EXAMPLE,
    )
    return DisplayTable("Breaker trips", columns, agent["trips"])


def assertions(agent: Row) -> DisplayTable:
    """Return the table of broken assertions, by version and rule."""

    def rule(row: Row) -> str:
        judge = f" (model-labelled by {row['judge_model']})" if row["judge_model"] else ""
        return f"{row['rule']}{judge}"

    def succeeded(row: Row) -> str:
        labelled = row["labelled_runs"]
        return f"{row['successful']:,} of {labelled:,}" if labelled else UNKNOWN

    columns = (
        _VERSION,
        Column("rule", rule, is_text=True),
        figure("runs", "runs"),
        figure("share", "share_of_runs", percent),
        Column("succeeded", succeeded),
        _EXAMPLE,
    )
    caption = "Succeeded is of the runs with a finding that have a success label."
    return DisplayTable("Broken assertions", columns, agent["assertions"], caption)


def side_effects(agent: Row) -> DisplayTable:
    """Return the side effects that candidates attempted and the sandbox refused."""
    columns = (
        _VERSION,
        Column("tried", lambda row: _ATTEMPTS[row["rule"]], is_text=True),
        text("what", "detail"),
        figure("runs", "runs"),
        Column(
            "for example",
            lambda row: f"case {row['example_case_id']}, run {row['example_run_id']}",
            is_text=True,
        ),
    )
    caption = "Each was refused in shadow."
    return DisplayTable("Attempts at side effects", columns, agent["side_effects"], caption)


def latency(agent: Row) -> DisplayTable:
    """Return the latency of runs, of steps, and of the ten tools with the longest tails."""
    tools = [row for row in agent["latency"] if row["tool"] is not None]
    slowest = sorted(tools, key=lambda row: -row["p99_s"])[:10]
    columns = (
        Column(
            "of",
            lambda row: row["measure"] if row["tool"] is None else f"tool {row['tool']}",
            is_text=True,
        ),
        _VERSION,
        figure("count", "count"),
        figure("p50", "p50_s", seconds),
        figure("p95", "p95_s", seconds),
        figure("p99", "p99_s", seconds),
    )
    return DisplayTable(
        "Latency", columns, [row for row in agent["latency"] if row["tool"] is None] + slowest
    )
