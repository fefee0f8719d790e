"""Beginning, ending and listing silences. They are in the store, so every replica keeps to them."""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

from shadowloop.records.errors import InputError
from shadowloop.records.settings import read_duration
from shadowloop.server.alerts.holds import Silence, apply_holds
from shadowloop.server.alerts.state import AlertState, edit_alert_state, read_alert_state
from shadowloop.server.config.alerts import AlertSettings
from shadowloop.server.storage.store import Store

_MAX_LENGTH = timedelta(days=90)
_MAX_SILENCES = 200
_MAX_AGENT_LENGTH = 200


def read_silences(store: Store) -> list[Silence]:
    """Return the silences that have not ended, the soonest to end first."""
    return _active(read_alert_state(store).silences, datetime.now(UTC))


def begin_silence(
    store: Store,
    settings: AlertSettings,
    length: str,
    *,
    alert: str | None = None,
    rule: str | None = None,
    agent: str | None = None,
    by: str | None = None,
) -> Silence:
    """Silence one alert, or those of a rule or an agent, for a time such as "2h".

    `alert` is an id, or the beginning of one. Raises `InputError` for what cannot be silenced.
    """
    span = read_duration(length)
    if span is None or not timedelta(0) < span <= _MAX_LENGTH:
        raise InputError(f'cannot silence for "{length}": write 30m, 2h or 7d, up to 90 days')
    if not (alert or rule or agent) or (alert and (rule or agent)):
        raise InputError("say what to silence: either an alert's id, or a rule, an agent or both")
    if agent and len(agent) > _MAX_AGENT_LENGTH:
        raise InputError(f"an agent's name in an alert has up to {_MAX_AGENT_LENGTH} characters")
    now = datetime.now(UTC)
    with edit_alert_state(store) as state:
        rules = dict.fromkeys([*settings.every_rule, *(known.rule for known in state.alerts)])
        if rule and rule not in rules:
            raise InputError(f'no rule is named "{rule}"; the rules are {", ".join(rules)}')
        if alert:
            alert = _whole_id(alert, (known.id for known in state.alerts), "alert")
            rule, agent = next((one.rule, one.agent) for one in state.alerts if one.id == alert)
        new = Silence(
            alert=alert or None, rule=rule or None, agent=agent or None, until=now + span, by=by
        )
        others = [silence for silence in _active(state.silences, now) if silence.id != new.id]
        if len(others) >= _MAX_SILENCES:
            raise InputError(f"there are {_MAX_SILENCES} silences already; end one first")
        _set_silences(state, [*others, new], now)
    return new


def end_silence(store: Store, silence_id: str) -> Silence:
    """End the silence with this id, or beginning of an id, and return it."""
    now = datetime.now(UTC)
    with edit_alert_state(store) as state:
        active = {silence.id: silence for silence in _active(state.silences, now)}
        ended = active.pop(_whole_id(silence_id, active, "silence"))
        _set_silences(state, list(active.values()), now)
    return ended


def _set_silences(state: AlertState, silences: list[Silence], now: datetime) -> None:
    state.silences = tuple(silences)
    state.alerts = apply_holds(state.alerts, silences, now)


def _active(silences: Iterable[Silence], now: datetime) -> list[Silence]:
    return sorted((each for each in silences if each.until > now), key=lambda each: each.until)


def _whole_id(beginning: str, ids: Iterable[str], noun: str) -> str:
    found = {known for known in ids if beginning and known.startswith(beginning)}
    if len(found) != 1:
        how_many = "more than one" if found else "no"
        raise InputError(
            f'{how_many} {noun} has the id "{beginning}"; `shadowloop alerts` lists them'
        )
    return found.pop()
