"""`shadowloop alerts`: list the alerts, or send a test to every channel."""

import json
import logging
from typing import TYPE_CHECKING, Annotated

import typer

from shadowloop.cli.options import DEFAULT_STORE, ConfigOption, StoreOption
from shadowloop.cli.terminal_log import printable
from shadowloop.records.errors import InputError

if TYPE_CHECKING:
    from shadowloop.alerts.alert import Alert
    from shadowloop.records.alert_settings import AlertSettings

log = logging.getLogger("shadowloop")

_TITLES = ("state", "since (UTC)", "rule", "agent", "summary", "delivery")
_USUAL_ADDRESS = "http://127.0.0.1:4318"


def alerts(
    test: Annotated[
        bool, typer.Option("--test", help="Send a test to each channel; exit 1 if one fails.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    store: StoreOption = DEFAULT_STORE,
    config: ConfigOption = None,
) -> None:
    """List the firing, pending and resolved alerts, as `serve` last saw them."""
    from shadowloop.alerts.state import read_alerts
    from shadowloop.ingest.config_file import load_config
    from shadowloop.store.folder import Store

    settings = load_config(config).alerts
    if test:
        raise typer.Exit(0 if _test(settings, as_json) else 1)
    found = read_alerts(Store.open(store))
    if as_json:
        print(json.dumps([alert.as_json() for alert in found], indent=2))
    elif found:
        _print(found)
    else:
        print("No alerts. The rules are looked at while `shadowloop serve` runs.")
    if not settings.channels:
        log.info("No channel is configured, so nobody is told: add one under [alerts.channels].")


def _test(settings: "AlertSettings", as_json: bool) -> bool:
    from shadowloop.alerts.rehearsal import rehearse

    if not settings.channels:
        raise InputError("there is no channel to test: add one under [alerts.channels]")
    errors = rehearse(settings.channels, settings.base_url or _USUAL_ADDRESS)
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


def _print(found: "list[Alert]") -> None:
    from shadowloop.cli.terminal import console, grid

    rows = [
        [
            each.state,
            f"{each.since:%Y-%m-%d %H:%M:%S}",
            each.rule,
            each.agent or "",
            each.summary,
            _deliveries(each),
        ]
        for each in found
    ]
    console().print(grid(_TITLES, [True] * len(_TITLES), rows))


def _deliveries(alert: "Alert") -> str:
    return "; ".join(
        f"{name}: {alert.delivery_status(name)}" + (f" ({each.error})" if each.error else "")
        for name, each in alert.deliveries.items()
    )
