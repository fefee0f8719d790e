"""The commands `alerts` and `drift`."""

import json
import logging
from typing import TYPE_CHECKING, Annotated

import typer

from shadowloop.records.errors import InputError
from shadowloop.server.cli.options import (
    DEFAULT_STORE,
    ConfigOption,
    StoreOption,
    open_warehouse,
    printable,
)
from shadowloop.server.cli.silencing import SHOWN_ID_LENGTH, describe

if TYPE_CHECKING:
    from shadowloop.server.alerts.alert import Alert
    from shadowloop.server.config.alerts import AlertSettings
    from shadowloop.server.drift.samples import Drift

log = logging.getLogger("shadowloop")

_TITLES = ("id", "state", "since (UTC)", "rule", "agent", "summary", "delivery")
_DEFAULT_ADDRESS = "http://127.0.0.1:4318"

_MAX_SHIFTS_SHOWN = 3


def alerts(
    test: Annotated[
        bool, typer.Option("--test", help="Send a test to each channel; exit 1 if one fails.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    store: StoreOption = DEFAULT_STORE,
    config: ConfigOption = None,
) -> None:
    """List the firing, pending and resolved alerts, as `serve` last saw them."""
    from shadowloop.server.alerts.silencing import read_silences
    from shadowloop.server.alerts.state import read_alerts
    from shadowloop.server.config.file import load_config
    from shadowloop.server.storage.store import Store

    settings = load_config(config).alerts
    if test:
        raise typer.Exit(0 if _test_channels(settings, as_json) else 1)
    opened = Store.open(store)
    found = read_alerts(opened)
    if as_json:
        print(json.dumps([alert.as_json() for alert in found], indent=2))
    elif found:
        _print_alerts(found)
    else:
        print("No alerts. The rules are looked at while `shadowloop serve` runs.")
    for silence in () if as_json else read_silences(opened):
        print(printable(describe(silence)))
    if not settings.channels:
        log.info("No channel is configured, so nobody is told: add one under [alerts.channels].")


def drift(
    agent: Annotated[str | None, typer.Option(help="Show only this agent.")] = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="VERSION", help="Use this version as the baseline.")
    ] = None,
    version: Annotated[
        str | None, typer.Option(help="Compare all of this version, in place of recent traffic.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every shift as JSON.")] = False,
    store: StoreOption = DEFAULT_STORE,
    config: ConfigOption = None,
) -> None:
    """Say what moved between each agent's baseline and its recent conversations."""
    from shadowloop.server.drift.query import read_drift

    drifts = read_drift(open_warehouse(store, config), agent, baseline=baseline, version=version)
    if as_json:
        print(json.dumps([result.as_json() for result in drifts], indent=2, allow_nan=False))
    else:
        text = "\n\n".join("\n".join(_drift_lines(result)) for result in drifts)
        print(printable(text or "The store has no live runs yet."))


def _test_channels(settings: "AlertSettings", as_json: bool) -> bool:
    from shadowloop.server.alerts.notifier import send_test_alert

    if not settings.channels:
        raise InputError("there is no channel to test: add one under [alerts.channels]")
    errors = send_test_alert(settings.channels, settings.base_url or _DEFAULT_ADDRESS)
    if as_json:
        results = [
            {"channel": name, "delivered": error is None, "error": error}
            for name, error in errors.items()
        ]
        print(json.dumps(results, indent=2))
    else:
        for name, error in errors.items():
            print(printable(f"{name}: failed: {error}" if error else f"{name}: delivered"))
    return not any(errors.values())


def _print_alerts(alerts: "list[Alert]") -> None:
    from shadowloop.server.cli.terminal import console, grid

    rows = [
        [
            alert.id[:SHOWN_ID_LENGTH],
            "silenced" if alert.silenced_until else alert.state,
            f"{alert.since:%Y-%m-%d %H:%M:%S}",
            alert.rule,
            alert.agent or "",
            alert.summary,
            _deliveries(alert),
        ]
        for alert in alerts
    ]
    console().print(grid(_TITLES, [True] * len(_TITLES), rows))


def _deliveries(alert: "Alert") -> str:
    return "; ".join(
        f"{name}: {alert.delivery_status(name)}"
        + (f" ({delivery.error})" if delivery.error else "")
        for name, delivery in alert.deliveries.items()
    )


def _drift_lines(drift: "Drift") -> list[str]:
    from shadowloop.server.drift import wording

    if drift.reason:
        return [f"{drift.agent}: not judged: {drift.reason}"]
    lines = [f"{drift.agent}: {drift.status}, against {drift.baseline}"]
    shown = drift.moved or [shift for shift in drift.shifts if shift.direction][:_MAX_SHIFTS_SHOWN]
    if shown and not drift.drifted:
        lines.append("  The largest changes, which may still be chance:")
    for sides, shifts in wording.by_sides(shown).items():
        lines += [*(f"  - {shift.sentence}" for shift in shifts), f"    ({sides})"]
    return [*lines, *(f"  {note}" for note in wording.notes(drift))]
