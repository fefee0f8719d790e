"""The `replay` and `scores` commands."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shadowloop.cli.options import (
    DEFAULT_STORE,
    ConfigOption,
    HtmlOption,
    StoreOption,
    open_derived,
)
from shadowloop.records.errors import InputError

if TYPE_CHECKING:
    from shadowloop.records.replays import ConditionKind

log = logging.getLogger("shadowloop")

JsonOption = Annotated[bool, typer.Option("--json", help="Print the scores as JSON.")]
JunitOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Write the thresholds as JUnit XML.")
]
MarkdownOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Write a summary in Markdown.")
]


def replay(
    folder: Annotated[Path, typer.Argument(metavar="SUITE", help="The suite's folder.")] = Path(
        "suite"
    ),
    candidate: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Repeatable.  [default: all]")
    ] = None,
    trials: Annotated[int, typer.Option(min=1, max=1000, help="Clean trials of each case.")] = 8,
    stresses: Annotated[
        list[str] | None,
        typer.Option(
            "--with",
            metavar="KIND,...",
            help="Also under: faults, typos, paraphrase, persona, long, load.",
        ),
    ] = None,
    stress_trials: Annotated[
        int, typer.Option(min=1, max=1000, help="Trials of each case under each of those.")
    ] = 1,
    seed: Annotated[int, typer.Option(min=0, max=2**32, help="Another gives new trials.")] = 0,
    holdout: Annotated[
        bool, typer.Option("--holdout", help="Play the held-out cases too.")
    ] = False,
    concurrency: Annotated[
        int | None,
        typer.Option(min=1, max=1000, help="Trials at once.  [default: each candidate's]"),
    ] = None,
    budget_usd: Annotated[
        float | None,
        typer.Option(
            min=0,
            help="For all its trials, those played before included.  [default: 20 a candidate]",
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
    """Play a suite to candidates and score them. Run it again to go on where it stopped."""
    from shadowloop.analytics.scores.screening import screen
    from shadowloop.cli.scoreboard import present
    from shadowloop.replay import replaying
    from shadowloop.replay.suite.files import read_suite

    conditions = _conditions(stresses or ())
    suite = read_suite(folder)
    cases = tuple(case for case in suite.cases if holdout or case.split == "main")
    if not cases:
        raise InputError(f"every case in {folder} is held out; --holdout plays those")
    _check_outputs(junit, markdown, html)

    derived = open_derived(store, config, create=True)
    named = replaying.choose_candidates(derived.config, suite.agent, candidate or ())
    kept, dropped = screen(derived.config.agent(suite.agent).replay.scores, list(named))
    for each in dropped:
        log.info("%s is screened out: %s", each.candidate, each.reason)
    if not kept:
        raise InputError("every candidate was screened out by its public score")

    request = replaying.Request(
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
        replay_id, tally = replaying.replay(derived, request)
    except KeyboardInterrupt:
        log.warning("interrupted; the same command goes on from here")
        raise
    log.info("%s", tally)
    if tally.stopped and tally.finished < tally.planned:
        log.warning("the replay is unfinished: %s", tally.stopped)
    raise typer.Exit(
        present(derived, replay_id, as_json=as_json, junit=junit, markdown=markdown, html=html)
    )


def scores(
    replay_id: Annotated[
        str | None, typer.Argument(metavar="[REPLAY]", help="Its id.  [default: the newest]")
    ] = None,
    agent: Annotated[str | None, typer.Option(help="The newest of this agent.")] = None,
    as_json: JsonOption = False,
    junit: JunitOption = None,
    markdown: MarkdownOption = None,
    html: HtmlOption = None,
    store: StoreOption = DEFAULT_STORE,
    config: ConfigOption = None,
) -> None:
    """Show a stored replay: exit 0 if its thresholds hold, 1 if not, 3 if it cannot be said."""
    from shadowloop.cli.scoreboard import present

    _check_outputs(junit, markdown, html)
    derived = open_derived(store, config)
    raise typer.Exit(
        present(
            derived,
            replay_id,
            agent=agent,
            as_json=as_json,
            junit=junit,
            markdown=markdown,
            html=html,
        )
    )


def _check_outputs(*paths: Path | None) -> None:
    """Known now, and not after all is paid for."""
    given = [path for path in paths if path]
    for path in given:
        if path.is_dir():
            raise InputError(f"{path} cannot be written: it is a folder")
        if not path.absolute().parent.is_dir():
            raise InputError(f"{path} cannot be written: its folder does not exist")
        if [each.resolve() for each in given].count(path.resolve()) > 1:
            raise InputError(f"{path} is given for two outputs; each needs a file of its own")


def _conditions(stresses: Sequence[str]) -> list["ConditionKind"]:
    from shadowloop.replay.conditions import CONDITIONS

    asked = {
        "clean",
        *(word for each in stresses for word in each.lower().replace(",", " ").split()),
    }
    for unknown in sorted(asked - CONDITIONS.keys()):
        kinds = ", ".join(kind for kind in CONDITIONS if kind != "clean")
        raise InputError(f'--with takes {kinds}, not "{unknown}"')
    return [kind for kind in CONDITIONS if kind in asked]
