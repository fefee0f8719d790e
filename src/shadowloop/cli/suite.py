"""`shadowloop suite`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shadowloop.cli.options import DEFAULT_STORE, ConfigOption, StoreOption, open_derived
from shadowloop.records.errors import InputError
from shadowloop.records.words import counted

if TYPE_CHECKING:
    from shadowloop.records.suites import Manifest
    from shadowloop.replay.suite.drawing import Drawing

_LISTED = 5


def suite(
    folder: Annotated[Path, typer.Argument(help="The suite's folder.")] = Path("suite"),
    agent: Annotated[str | None, typer.Option(help="The agent whose runs are drawn.")] = None,
    version: Annotated[str | None, typer.Option(help="Only this version's runs.")] = None,
    size: Annotated[
        int | None, typer.Option(min=1, max=5000, help="The cases to draw.  [default: 100]")
    ] = None,
    since: Annotated[
        str | None, typer.Option(help="Only runs since then: 24h, 7d, 2026-01-31.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(help="Decides the cases and the holdout.  [default: 0]")
    ] = None,
    holdout: Annotated[
        float | None,
        typer.Option("--holdout-share", min=0, max=1, help="Of the cases.  [default: 0.2]"),
    ] = None,
    field: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A further field that is personal.")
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

    from shadowloop.analytics.since import parse_since
    from shadowloop.cli.terminal_log import printable, printable_json
    from shadowloop.replay.suite.drawing import DEFAULT_SIZE, draw_suite, refresh_suite
    from shadowloop.replay.suite.files import read_manifest

    start = None if since is None else parse_since(since)
    options = {"agent": agent, "version": version, "since": start, "seed": seed, "holdout": holdout}
    manifest = _manifest(
        read_manifest(folder) if refresh else None,
        {name: value for name, value in options.items() if value is not None},
        field or [],
    )
    derived = open_derived(store, config)
    if refresh:
        drawing = refresh_suite(derived, folder, manifest, size)
    else:
        drawing = draw_suite(derived, folder, manifest, size or DEFAULT_SIZE)
    if as_json:
        print(printable_json(orjson.dumps(drawing, option=orjson.OPT_INDENT_2).decode()))
    else:
        lines = [*_lines(drawing, folder), *(_drift_lines(drawing) if refresh else ())]
        print(printable("\n".join(lines)))


def _manifest(earlier: "Manifest | None", given: dict[str, Any], fields: list[str]) -> "Manifest":
    from pydantic import ValidationError

    from shadowloop.records.suites import Manifest
    from shadowloop.records.validation import explain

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


def _lines(drawing: "Drawing", folder: Path) -> Iterator[str]:
    yield f"Drew {drawing.added:,} of {counted(drawing.available, 'case')} of {drawing.agent}."
    yield f"{folder} has {counted(drawing.cases, 'case')}, {drawing.held_out:,} held out."
    for kind in ("turns", "outcome"):
        counts = [
            (trait.removeprefix(f"{kind}: "), count)
            for trait, count in drawing.traits.items()
            if trait.startswith(f"{kind}: ")
        ]
        counts.sort(key=lambda each: (len(each[0].split("-")[0]), each[0]))
        if counts:
            yield f"  {kind}: " + ", ".join(f"{name} ({count:,})" for name, count in counts)
    if drawing.write_tools:
        yield f"  expected writes: {_some(drawing.write_tools, 20)}"
        yield "  (if one of these only reads, add it to read_tools, delete the suite and redraw)"
    if drawing.missing:
        yield f"  in the traffic, and in no case: {_some(drawing.missing, _LISTED)}"
    for reason, count in drawing.undrawn.items():
        yield f"Could not draw {counted(count, 'conversation')}: {reason}."
    if drawing.without_writes:
        yield (
            f"Writes are not checked in {counted(drawing.without_writes, 'case')}, "
            'as when the recorded run failed. Fill in each "writes": null.'
        )
    if unmarked := drawing.traits.get("outcome: unknown"):
        yield f"No label says that the recording is right in {counted(unmarked, 'case')}."
    if drawing.added:
        yield "Read the new files before you share them: free text can keep personal details."


def _some(names: Sequence[str], most: int) -> str:
    more = f", and {len(names) - most:,} more" if names[most:] else ""
    return ", ".join(names[:most]) + more


def _drift_lines(drawing: "Drawing") -> Iterator[str]:
    drift = drawing.drift
    if drift is None:
        has_new = (
            "the store has none of the suite's runs" if drawing.available else "nothing is new"
        )
        yield f"Drift from production is not measured: {has_new}."
        return
    yield f"Drift from production before this refresh: {drift.distance:.2f}, on a scale of 0 to 1."
    for gap in drift.gaps[:_LISTED]:
        yield f"  {gap.trait}: {gap.suite:.0%} of the suite, {gap.traffic:.0%} of the new cases"
    if drift.shifts is None:
        yield "There are too few conversations to tell that from chance."
    else:
        yield "Beyond chance:" if drift.shifts else "No change is beyond chance."
        yield from (f"  {shift.sentence}" for shift in drift.shifts)
