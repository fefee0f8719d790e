"""The command `silence`."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from shadowloop.records.errors import InputError, counted
from shadowloop.server.cli.options import DEFAULT_STORE, ConfigOption, StoreOption, printable

if TYPE_CHECKING:
    from shadowloop.server.alerts.holds import Silence

SHOWN_ID_LENGTH = 8


def silence(
    alert: Annotated[
        str | None, typer.Argument(help="This alert is silenced. `shadowloop alerts` shows its id.")
    ] = None,
    rule: Annotated[str | None, typer.Option(help="Silence the alerts of this rule.")] = None,
    agent: Annotated[str | None, typer.Option(help="Silence the alerts of this agent.")] = None,
    length: Annotated[
        str, typer.Option("--for", metavar="TIME", help="Silence for this long, as in 30m or 7d.")
    ] = "2h",
    end: Annotated[str | None, typer.Option(metavar="ID", help="End this silence now.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the silence as JSON.")] = False,
    store: StoreOption = DEFAULT_STORE,
    config: ConfigOption = None,
) -> None:
    """Stop sending an alert, or those of a rule or an agent, for a time."""
    from shadowloop.server.alerts.silencing import begin_silence, end_silence
    from shadowloop.server.alerts.state import read_alerts
    from shadowloop.server.config.file import load_config
    from shadowloop.server.storage.store import Store

    opened = Store.open(store)
    if end is None:
        settings = load_config(config).alerts
        result = begin_silence(opened, settings, length, alert=alert, rule=rule, agent=agent)
        firing = sum(one.state == "firing" and result.matches(one) for one in read_alerts(opened))
        said = f"{describe(result)}\nIt matches {counted(firing, 'firing alert')}."
    elif alert or rule or agent:
        raise InputError("--end takes a silence's id, and no alert, rule or agent")
    else:
        result = end_silence(opened, end)
        said = "The silence has ended."
    print(json.dumps(result.as_json(), indent=2) if as_json else printable(said))


def describe(silence: "Silence") -> str:
    """Return a silence in words, with the command that ends it."""
    what = f"{'one alert' if silence.alert else 'alerts'} of {silence.rule or 'any rule'}"
    by = f" by {silence.by}" if silence.by else ""
    return (
        f"Silenced{by} until {silence.until:%Y-%m-%d %H:%M} UTC: {what} for "
        f"{silence.agent or 'any agent'}. To end that: shadowloop silence --end "
        f"{silence.id[:SHOWN_ID_LENGTH]}"
    )
