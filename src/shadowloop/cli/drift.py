"""`shadowloop drift`."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from shadowloop.cli.options import DEFAULT_STORE, ConfigOption, StoreOption, open_derived

if TYPE_CHECKING:
    from shadowloop.analytics.drift.shifts import Drift

_NEAREST = 3


def drift(
    agent: Annotated[str | None, typer.Option(help="Only this agent.")] = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="VERSION", help="In place of the configured baseline.")
    ] = None,
    version: Annotated[
        str | None, typer.Option(help="Compare all of this version, in place of recent traffic.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every shift as JSON.")] = False,
    store: StoreOption = DEFAULT_STORE,
    config: ConfigOption = None,
) -> None:
    """Say what moved between each agent's baseline and its recent conversations."""
    from shadowloop.analytics.drift.reading import read_drift
    from shadowloop.cli.terminal_log import printable

    drifts = read_drift(open_derived(store, config), agent, baseline=baseline, version=version)
    if as_json:
        print(json.dumps([each.as_json() for each in drifts], indent=2, allow_nan=False))
    else:
        text = "\n\n".join("\n".join(_lines(each)) for each in drifts)
        print(printable(text or "The store has no live runs yet."))


def _lines(drift: "Drift") -> list[str]:
    from shadowloop.analytics.drift import wording

    if drift.reason:
        return [f"{drift.agent}: not judged: {drift.reason}"]
    lines = [f"{drift.agent}: {drift.status}, against {drift.baseline}"]
    shown = drift.moved or [shift for shift in drift.shifts if shift.direction][:_NEAREST]
    if shown and not drift.drifted:
        lines.append("  The largest changes, which may still be chance:")
    for sides, shifts in wording.by_sides(shown).items():
        lines += [*(f"  - {shift.sentence}" for shift in shifts), f"    ({sides})"]
    return [*lines, *(f"  {note}" for note in wording.notes(drift))]
