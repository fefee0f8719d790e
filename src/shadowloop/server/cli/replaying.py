"""The commands `suite`, `replay` and `scores`."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shadowloop.records.errors import InputError, counted
from shadowloop.server.cli.options import (
    DEFAULT_STORE,
    ConfigOption,
    HtmlOption,
    SinceOption,
    StoreOption,
    open_warehouse,
)

if TYPE_CHECKING:
    from shadowloop.server.facts.replays import ConditionKind
    from shadowloop.server.facts.suites import Manifest
    from shadowloop.server.replay.suite.drawing import SuiteSummary

log = logging.getLogger("shadowloop")

_MAX_LISTED = 5

JsonOption = Annotated[bool, typer.Option("--json", help="Print the scores as JSON.")]
JunitOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Write the thresholds as JUnit XML.")
]
MarkdownOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Write a summary in Markdown.")
]


def suite(
    folder: Annotated[Path, typer.Argument(help="Write the suite to this folder.")] = Path("suite"),
    agent: Annotated[str | None, typer.Option(help="Draw from the runs of this agent.")] = None,
    version: Annotated[
        str | None, typer.Option(help="Draw only from the runs of this version.")
    ] = None,
    size: Annotated[
        int | None, typer.Option(min=1, max=5000, help="Draw this many cases.  [default: 100]")
    ] = None,
    since: SinceOption = None,
    seed: Annotated[
        int | None,
        typer.Option(help="Choose the cases and the holdout with this seed.  [default: 0]"),
    ] = None,
    holdout: Annotated[
        float | None,
        typer.Option(
            "--holdout-share",
            min=0,
            max=1,
            help="Hold out this share of the cases.  [default: 0.2]",
        ),
    ] = None,
    field: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Anonymise this field too. Repeat it for several."),
    ] = None,
    refresh: Annotated[
        bool, typer.Option("--refresh", help="Add new traffic, and say how far it has drifted.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")] = False,
    store: StoreOption = DEFAULT_STORE,
    config: ConfigOption = None,
) -> None:
    """Draw anonymised cases from stored conversations, as files to review and replay."""
    import orjson

    from shadowloop.server.analytics.links import parse_since
    from shadowloop.server.cli.options import printable, printable_json
    from shadowloop.server.replay.suite.drawing import DEFAULT_SIZE, draw_suite, refresh_suite
    from shadowloop.server.replay.suite.files import read_manifest

    start = None if since is None else parse_since(since)
    options = {"agent": agent, "version": version, "since": start, "seed": seed, "holdout": holdout}
    manifest = _build_manifest(
        read_manifest(folder) if refresh else None,
        {name: value for name, value in options.items() if value is not None},
        field or [],
    )
    warehouse = open_warehouse(store, config)
    if refresh:
        summary = refresh_suite(warehouse, folder, manifest, size)
    else:
        summary = draw_suite(warehouse, folder, manifest, size or DEFAULT_SIZE)
    if as_json:
        print(printable_json(orjson.dumps(summary, option=orjson.OPT_INDENT_2).decode()))
    else:
        lines = [*_suite_lines(summary, folder), *(_drift_lines(summary) if refresh else ())]
        print(printable("\n".join(lines)))


def replay(
    folder: Annotated[
        Path, typer.Argument(metavar="SUITE", help="Read the suite from this folder.")
    ] = Path("suite"),
    candidate: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Play to this candidate. Repeat it for more.  [default: all]",
        ),
    ] = None,
    trials: Annotated[
        int, typer.Option(min=1, max=1000, help="Play this many clean trials of each case.")
    ] = 8,
    stresses: Annotated[
        list[str] | None,
        typer.Option(
            "--with",
            metavar="KIND,...",
            help="Also play with these: faults, typos, paraphrase, persona, long, load.",
        ),
    ] = None,
    stress_trials: Annotated[
        int,
        typer.Option(min=1, max=1000, help="Play this many trials under each condition."),
    ] = 1,
    seed: Annotated[
        int, typer.Option(min=0, max=2**32, help="Give another seed for new trials.")
    ] = 0,
    holdout: Annotated[
        bool, typer.Option("--holdout", help="Play the held-out cases too.")
    ] = False,
    concurrency: Annotated[
        int | None,
        typer.Option(
            min=1, max=1000, help="Play this many trials at once.  [default: each candidate's]"
        ),
    ] = None,
    budget_usd: Annotated[
        float | None,
        typer.Option(
            min=0,
            help="Spend at most this many US dollars, counting the trials played before.  "
            "[default: 20 a candidate]",
        ),
    ] = None,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Play again the turns that got no answer.")
    ] = False,
    as_json: JsonOption = False,
    junit: JunitOption = None,
    markdown: MarkdownOption = None,
    html: HtmlOption = None,
    store: StoreOption = DEFAULT_STORE,
    config: ConfigOption = None,
) -> None:
    """Play a suite to the candidates, and score them.

    If it is interrupted, run the same command again to continue.
    """
    from shadowloop.server.cli.scoreboard import output_scores
    from shadowloop.server.replay import command
    from shadowloop.server.replay.suite.files import read_suite
    from shadowloop.server.scores.scoring import screen

    conditions = _parse_conditions(stresses or ())
    suite = read_suite(folder)
    cases = tuple(case for case in suite.cases if holdout or case.split == "main")
    if not cases:
        raise InputError(f"every case in {folder} is held out; --holdout plays those")
    _check_outputs(junit, markdown, html)

    warehouse = open_warehouse(store, config, create=True)
    named = command.choose_candidates(warehouse.config, suite.agent, candidate or ())
    kept, dropped = screen(warehouse.config.agent(suite.agent).replay.scores, list(named))
    for screened in dropped:
        log.info("%s is screened out: %s", screened.candidate, screened.reason)
    if not kept:
        raise InputError("every candidate was screened out by its public score")

    request = command.ReplayRequest(
        suite=dataclasses.replace(suite, cases=cases),
        candidates=kept,
        conditions=conditions,
        trials=trials,
        stress_trials=stress_trials,
        seed=seed,
        concurrency=concurrency,
        budget_usd=budget_usd,
        retry_failed=retry_failed,
    )
    try:
        replay_id, progress = command.replay(warehouse, request)
    except KeyboardInterrupt:
        log.warning("interrupted; the same command goes on from here")
        raise
    log.info("%s", progress)
    if progress.stopped and progress.finished < progress.planned:
        log.warning("the replay is unfinished: %s", progress.stopped)
    raise typer.Exit(
        output_scores(
            warehouse, replay_id, as_json=as_json, junit=junit, markdown=markdown, html=html
        )
    )


def scores(
    replay_id: Annotated[
        str | None,
        typer.Argument(
            metavar="[REPLAY]", help="Show the replay with this id.  [default: the newest]"
        ),
    ] = None,
    agent: Annotated[str | None, typer.Option(help="Show the newest replay of this agent.")] = None,
    as_json: JsonOption = False,
    junit: JunitOption = None,
    markdown: MarkdownOption = None,
    html: HtmlOption = None,
    store: StoreOption = DEFAULT_STORE,
    config: ConfigOption = None,
) -> None:
    """Show the scores of a stored replay.

    It exits with 0 if the thresholds hold, 1 if they do not, and 3 if that cannot be said.
    """
    from shadowloop.server.cli.scoreboard import output_scores

    _check_outputs(junit, markdown, html)
    warehouse = open_warehouse(store, config)
    raise typer.Exit(
        output_scores(
            warehouse,
            replay_id,
            agent=agent,
            as_json=as_json,
            junit=junit,
            markdown=markdown,
            html=html,
        )
    )


def _build_manifest(
    earlier: "Manifest | None", given: dict[str, Any], fields: list[str]
) -> "Manifest":
    """Return the suite's manifest from the options, laid over the earlier one in a refresh."""
    from pydantic import ValidationError

    from shadowloop.records.tables import explain
    from shadowloop.server.facts.suites import Manifest

    if earlier is None and "agent" not in given:
        raise InputError("name the agent with --agent, or add to a suite with --refresh")
    if not all(any(map(str.isalnum, name)) for name in fields):
        raise InputError("--field takes the name of a field, such as loyalty_number")
    kept = earlier.model_dump() if earlier else {}
    for name in ("agent", "seed", "holdout"):
        if name in kept and given.get(name, kept[name]) != kept[name]:
            flag = "holdout-share" if name == "holdout" else name
            raise InputError(
                f"the suite was drawn with --{flag} {kept[name]}, which a refresh cannot change"
            )
    named = tuple(dict.fromkeys([*kept.get("fields", ()), *fields]))
    try:
        return Manifest.model_validate(kept | given | {"fields": named})
    except ValidationError as error:
        raise InputError(explain(error)) from None


def _suite_lines(summary: "SuiteSummary", folder: Path) -> Iterator[str]:
    yield f"Drew {summary.added:,} of {counted(summary.available, 'case')} of {summary.agent}."
    yield f"{folder} has {counted(summary.cases, 'case')}, {summary.held_out:,} held out."
    for kind in ("turns", "outcome"):
        counts = [
            (trait.removeprefix(f"{kind}: "), count)
            for trait, count in summary.traits.items()
            if trait.startswith(f"{kind}: ")
        ]
        counts.sort(key=lambda entry: (len(entry[0].split("-")[0]), entry[0]))
        if counts:
            yield f"  {kind}: " + ", ".join(f"{name} ({count:,})" for name, count in counts)
    if summary.write_tools:
        yield f"  expected writes: {_truncated_list(summary.write_tools, 20)}"
        yield "  (if one of these only reads, add it to read_tools, delete the suite and redraw)"
    if summary.missing:
        yield f"  in the traffic, and in no case: {_truncated_list(summary.missing, _MAX_LISTED)}"
    for reason, count in summary.undrawn.items():
        yield f"Could not draw {counted(count, 'conversation')}: {reason}."
    if summary.without_writes:
        yield (
            f"Writes are not checked in {counted(summary.without_writes, 'case')}, "
            'as when the recorded run failed. Fill in each "writes": null.'
        )
    if unmarked := summary.traits.get("outcome: unknown"):
        yield f"No label says that the recording is right in {counted(unmarked, 'case')}."
    if summary.added:
        yield "Read the new files before you share them: free text can keep personal details."


def _truncated_list(names: Sequence[str], limit: int) -> str:
    more = f", and {len(names) - limit:,} more" if names[limit:] else ""
    return ", ".join(names[:limit]) + more


def _drift_lines(summary: "SuiteSummary") -> Iterator[str]:
    drift = summary.drift
    if drift is None:
        has_new = (
            "the store has none of the suite's runs" if summary.available else "nothing is new"
        )
        yield f"Drift from production is not measured: {has_new}."
        return
    yield f"Drift from production before this refresh: {drift.distance:.2f}, on a scale of 0 to 1."
    for gap in drift.gaps[:_MAX_LISTED]:
        yield f"  {gap.trait}: {gap.suite:.0%} of the suite, {gap.traffic:.0%} of the new cases"
    if drift.shifts is None:
        yield "There are too few conversations to tell that from chance."
    else:
        yield "Beyond chance:" if drift.shifts else "No change is beyond chance."
        yield from (f"  {shift.sentence}" for shift in drift.shifts)


def _check_outputs(*paths: Path | None) -> None:
    """Raise `InputError` if an output cannot be written, before any money is spent on trials."""
    given = [path for path in paths if path]
    for path in given:
        if path.is_dir():
            raise InputError(f"{path} cannot be written: it is a folder")
        if not path.absolute().parent.is_dir():
            raise InputError(f"{path} cannot be written: its folder does not exist")
        if [other.resolve() for other in given].count(path.resolve()) > 1:
            raise InputError(f"{path} is given for two outputs; each needs a file of its own")


def _parse_conditions(stresses: Sequence[str]) -> list["ConditionKind"]:
    from shadowloop.server.replay.conditions import CONDITIONS

    requested = {
        "clean",
        *(word for value in stresses for word in value.lower().replace(",", " ").split()),
    }
    for unknown in sorted(requested - CONDITIONS.keys()):
        kinds = ", ".join(kind for kind in CONDITIONS if kind != "clean")
        raise InputError(f'--with takes {kinds}, not "{unknown}"')
    return [kind for kind in CONDITIONS if kind in requested]
