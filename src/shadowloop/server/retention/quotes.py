"""Removing what quotes a conversation from outside the facts: alerts and stored paraphrases."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from datetime import datetime

import orjson

from shadowloop.records.errors import DamageError
from shadowloop.server.alerts.alert import Alert
from shadowloop.server.alerts.state import delete_damaged_state, edit_alert_state, read_alert_state
from shadowloop.server.analytics.queries import Connection, with_tables
from shadowloop.server.facts.fact import Fact
from shadowloop.server.facts.replays import ReplayedTurn, read_replay_fact
from shadowloop.server.pipeline.assembler import locate_traces
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.retention.requests import WORD_TABLES, select
from shadowloop.server.storage.backend import StorageBackend, StorageEntry
from shadowloop.server.storage.fact_reader import FactReader
from shadowloop.server.storage.state_files import read_state
from shadowloop.server.storage.store import Store


def quotable_words(warehouse: Warehouse, connection: Connection) -> list[str]:
    """Return digests of the words in the rows being removed, and of their parts in alerts."""
    select(connection, "words")
    found = select(connection, "removed_words")
    with suppress(DamageError):  # A damaged state is deleted whole.
        alerts = read_alert_state(warehouse.store).alerts
        if texts := [text for alert in alerts if alert.may_quote_content for text in _texts(alert)]:
            rules = " ".join(rule.query for rule in warehouse.config.alerts.sql.values())
            found += select(connection, "removed_word_parts", texts=texts, rules=rules)
    return [row["digest"] for row in found]


def drop_quoting_alerts(warehouse: Warehouse, digests: Collection[str]) -> int:
    """Delete the alerts with a word that only the erased rows held, and return their number."""
    with edit_alert_state(warehouse.store) as state:
        before = state.alerts
        if texts := {text for alert in before for text in _texts(alert)}:
            quoting = with_tables(
                warehouse, WORD_TABLES, lambda connection: _quoting(connection, texts, digests)
            )
            state.alerts = tuple(alert for alert in before if quoting.isdisjoint(_texts(alert)))
        state.erasures += 1
        delete_damaged_state(warehouse.store)
        return len(before) - len(state.alerts)


def drop_old_alerts(store: Store, cutoff: datetime) -> None:
    """Forget the alerts that resolved before `cutoff`, once every channel has been told so."""

    def is_old(alert: Alert) -> bool:
        is_delivered = all(delivery.told == "resolved" for delivery in alert.deliveries.values())
        return alert.state == "resolved" and alert.since < cutoff and is_delivered

    with edit_alert_state(store) as state:
        state.alerts = tuple(alert for alert in state.alerts if not is_old(alert))


def paraphrases_in(backend: StorageBackend, replayed: Iterable[Fact]) -> list[str]:
    """Return the file names of the stored paraphrases that these replay facts used."""
    turns = (turn for turn in map(read_replay_fact, replayed) if isinstance(turn, ReplayedTurn))
    messages = {turn.cue.message for turn in turns}
    stored = backend.listing("paraphrases") if messages else []
    advice = "Delete it, and run this again."
    return [
        entry.name
        for entry in stored
        if read_state(backend, entry.name, orjson.loads, advice) in messages
    ]


def drop_expiring_paraphrases(warehouse: Warehouse, expiring: Collection[str]) -> None:
    """Delete the paraphrases that only these traces used.

    An erasure finds a paraphrase through its trials, so none may outlast them.
    """
    backend = warehouse.store.backend
    if not backend.listing("paraphrases"):
        return
    rows = with_tables(
        warehouse, ["replay_trials"], lambda connection: select(connection, "trials")
    )
    trials = {row["trace_id"] for row in rows}

    def paraphrases_of(traces: Collection[str]) -> set[str]:
        facts = FactReader(warehouse.store).of_traces(locate_traces(warehouse, traces))
        return set(paraphrases_in(backend, (fact for fact in facts if fact.kind == "replay")))

    if names := paraphrases_of(trials.intersection(expiring)):
        backend.delete(map(StorageEntry, names - paraphrases_of(trials.difference(expiring))))


def _texts(alert: Alert) -> list[str]:
    """Return the texts of an alert that may quote a run.

    A built-in rule quotes only a run's id, in its link.
    """
    links = [alert.link.removeprefix("/runs/")] if alert.link.startswith("/runs/") else []
    if not alert.may_quote_content:
        return links
    return [*links, alert.summary.removeprefix(f"{alert.rule}: "), *alert.labels.values()]


def _quoting(connection: Connection, texts: Collection[str], digests: Collection[str]) -> set[str]:
    select(connection, "words")
    quoted = select(connection, "quoted_words", texts=list(texts), digests=list(digests))
    if not quoted:
        return set()
    remaining = select(connection, "remaining_words", words=[row["word"] for row in quoted])
    shared = {row["word"] for row in remaining}
    return {row["text"] for row in quoted if row["word"] not in shared}
