"""The `shadowloop` command. Each command imports what it needs, so that `--help` is quick."""

import atexit
import dataclasses
import gc
import json
import logging
import os
import sys
from enum import StrEnum
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from shadowloop.records.errors import InputError, ShadowloopError
from shadowloop.server.cli import (
    initializing,
    monitoring,
    removing,
    replaying,
    serving,
    shadowing,
    silencing,
)
from shadowloop.server.cli.options import (
    DEFAULT_STORE,
    ClusterOption,
    ConfigOption,
    HtmlOption,
    MarkdownOption,
    SinceOption,
    StoreOption,
    keep_memory_low,
    log_to_stderr,
    open_warehouse,
)

app = typer.Typer(
    help="Record an LLM agent's loop, break runaways, and compare it with a candidate in shadow.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
log = logging.getLogger("shadowloop")


class Format(StrEnum):
    table = "table"
    json = "json"
    csv = "csv"


def _print_version(asked: bool) -> None:
    if asked:
        print(f"shadowloop {version('shadowloop')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


app.command()(serving.demo)
app.command()(initializing.init)
app.command()(serving.serve)
app.command()(serving.assemble)
app.command()(shadowing.shadow)
app.command()(monitoring.alerts)
app.command()(silencing.silence)
app.command()(monitoring.drift)
app.command()(replaying.suite)
app.command()(replaying.replay)
app.command()(replaying.scores)
app.command()(removing.erase)
app.command()(removing.compact)


@app.command("import")
def import_(
    files: Annotated[
        list[Path],
        typer.Argument(metavar="FILE...", help="These files are imported. Each may be gzipped."),
    ],
    agent: Annotated[
        str | None, typer.Option(help="Give this agent's name to runs that have none.")
    ] = None,
    cluster: ClusterOption = None,
    store: StoreOption = DEFAULT_STORE,
    config: ConfigOption = None,
) -> None:
    """Import chats, session logs, traces, operators' decisions or feedback from files.

    If any file has an error, nothing is imported.
    """
    from shadowloop.server.analytics.notes import read_feedback_notes
    from shadowloop.server.ingest.importer import import_files
    from shadowloop.server.pipeline.assembler import catch_up, check_cluster
    from shadowloop.server.retention.remover import finish_removals

    warehouse = open_warehouse(store, config, create=True, cluster=cluster)
    check_cluster(warehouse)
    try:
        summaries = import_files(warehouse.store, files, agent, warehouse.config)
    except InputError as error:
        raise InputError(f"{error}\nNothing was imported.") from None
    catch_up(warehouse)
    finish_removals(warehouse)
    for summary in summaries:
        log.info("%s", summary)
    if any(summary.feedback for summary in summaries):
        for note in read_feedback_notes(warehouse):
            log.warning("%s", note)


@app.command()
def judge(
    agent: Annotated[str, typer.Option(help="Judge the runs of this agent.")],
    since: SinceOption = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Stop after this many runs.")] = None,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Ask again where no trusted verdict came.")
    ] = False,
    store: StoreOption = DEFAULT_STORE,
    config: ConfigOption = None,
) -> None:
    """Run the judges on stored runs, then exit.

    This checks the judged assertions, and compares the replies of trials.
    """
    from shadowloop.server.analytics.links import parse_since
    from shadowloop.server.shadowing.judges.stored import judge_stored

    start = None if since is None else parse_since(since)
    warehouse = open_warehouse(store, config)
    for line in judge_stored(warehouse, agent, since=start, limit=limit, retry_failed=retry_failed):
        log.info("%s", line)


@app.command()
def report(
    agent: Annotated[str | None, typer.Option(help="Show only this agent.")] = None,
    since: SinceOption = None,
    by: Annotated[
        str, typer.Option(help="Slice the loop figures by version, model or label:NAME.")
    ] = "version",
    loops: Annotated[
        bool, typer.Option("--loops", help="Print the loop figures in full, and nothing else.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    html: HtmlOption = None,
    store: StoreOption = DEFAULT_STORE,
    config: ConfigOption = None,
) -> None:
    """Show divergence, loop figures, findings, context growth, tail latency and cost."""
    from shadowloop.server.analytics.links import parse_since
    from shadowloop.server.analytics.loops.query import read_loops
    from shadowloop.server.cli.terminal import ReportPrinter
    from shadowloop.server.report.query import build_report
    from shadowloop.server.scores.query import newest_scores
    from shadowloop.server.web.pages import render_report

    if as_json and html:
        raise InputError("give --json or --html, not both")
    start = None if since is None else parse_since(since)
    warehouse = open_warehouse(store, config)
    if loops and not (as_json or html):  # those hold the loop figures in full anyway
        ReportPrinter().print_loops(read_loops(warehouse, agent, start, by))
        return
    result = build_report(warehouse, agent, start, by)
    if as_json:
        print(json.dumps(result.nested(), indent=2))
    elif html:
        replays = newest_scores(warehouse, agent, start)
        html.write_text(render_report(result, replays), encoding="utf-8")
        log.info("wrote %s", html)
    else:
        ReportPrinter().print(result)


@app.command()
def gate(
    agent: Annotated[str, typer.Option(help="Decide for this agent.")],
    candidate: Annotated[str, typer.Option(help="Test this shadowed candidate, or this version.")],
    reference: Annotated[
        str | None, typer.Option(help='Compare with this version. Give "human" for operators.')
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the verdict as JSON.")] = False,
    markdown: MarkdownOption = False,
    store: StoreOption = DEFAULT_STORE,
    config: ConfigOption = None,
) -> None:
    """Say whether to promote a candidate: exit 0 to promote, 1 to reject, 3 to hold."""
    from shadowloop.records.errors import StoreError, sentence
    from shadowloop.server.cli.terminal import EXIT_STATUS, print_result
    from shadowloop.server.gate.query import read_gate
    from shadowloop.server.gate.results import GateResult, GateTarget

    if as_json and markdown:
        raise InputError("give --json or --markdown, not both")
    try:
        warehouse = open_warehouse(store, config)
    except StoreError as missing:
        target = GateTarget(agent=agent, candidate=candidate, reference=reference)
        result = GateResult.without_evidence(target, sentence(str(missing)))
    else:
        result = read_gate(warehouse, agent, candidate, reference)
    if as_json:
        print(json.dumps(result.as_json(), indent=2, allow_nan=False))
    elif markdown:
        from shadowloop.server.cli.verdict_markdown import verdict_markdown

        print(verdict_markdown(result), end="")
    else:
        print_result(result)
    raise typer.Exit(EXIT_STATUS[result.verdict])


@app.command()
def sql(
    query: Annotated[str, typer.Argument(help="The query is one SELECT, in DuckDB's dialect.")],
    output: Annotated[
        Format, typer.Option("--format", help="Print the rows in this format.")
    ] = Format.table,
    store: StoreOption = DEFAULT_STORE,
    config: ConfigOption = None,
) -> None:
    """Query the views: runs, steps, tool_calls, comparisons, findings and shadow_steps."""
    from shadowloop.server.analytics.user_sql import select
    from shadowloop.server.cli import results

    printers = {
        Format.table: results.print_table,
        Format.json: results.print_json,
        Format.csv: results.print_csv,
    }
    printers[output](select(open_warehouse(store, config), query))


@app.command()
def doctor(
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
    endpoints: Annotated[
        bool,
        typer.Option(
            "--endpoints",
            help="Only make one small call to each configured model. Exits with 1 if any fails.",
        ),
    ] = False,
    store: StoreOption = DEFAULT_STORE,
    config: ConfigOption = None,
) -> None:
    """Say what has arrived, what is missing for shadowing, and whether run mode can be confined."""
    from shadowloop.sandbox.process import why_unavailable
    from shadowloop.server.cli.diagnosis import print_diagnosis, print_endpoint_checks
    from shadowloop.server.shadowing.doctor import diagnose

    if endpoints:
        raise typer.Exit(0 if print_endpoint_checks(store, config, as_json=as_json) else 1)
    # This needs no store, so it is printed even if the store cannot be opened.
    problem = why_unavailable()
    findings = {"confinement": {"available": problem is None, "problem": problem}}
    if not as_json:
        print(
            f"Run mode {'cannot' if problem else 'can'} be confined here. {problem or ''}".strip()
        )
    try:
        diagnosis = diagnose(open_warehouse(store, config))
        findings |= dataclasses.asdict(diagnosis)
    finally:
        if as_json:
            print(json.dumps(findings, indent=2))
    if not as_json:
        print_diagnosis(diagnosis)


def main() -> None:
    """Run the command line. An expected error is printed as one line, and exits with status 2."""
    sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # type: ignore[union-attr]
    log_to_stderr()
    keep_memory_low()
    atexit.register(gc.freeze)  # A last collection of every module would add 0.15 s to a command.
    # An agent's environment may have plugins that would trace the parsing of every record.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    try:
        app(prog_name="shadowloop")
    except ShadowloopError as error:
        log.error("%s", error)
        sys.exit(2)
    except OSError as error:
        log.error(
            "%s", f"{os.fsdecode(error.filename)}: {error.strerror}" if error.filename else error
        )
        sys.exit(2)
