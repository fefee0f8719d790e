"""Copies outside the facts and the tables: in alerts, and in a replay's paraphrases."""

from collections.abc import Collection, Iterable

import orjson

from shadowloop.alerts.alert import Alert
from shadowloop.alerts.state import changing, forget_damaged
from shadowloop.analytics.queries import Connection, with_tables
from shadowloop.assembly.derived import Derived
from shadowloop.collector.removal.queries import WORD_TABLES, select
from shadowloop.records.alert_settings import Rules
from shadowloop.records.facts import Fact
from shadowloop.records.replays import ReplayedTurn, read_replay_fact
from shadowloop.store.notes import read_note
from shadowloop.store.shelf import Shelf


def drop_quoting_alerts(derived: Derived, digests: Collection[str]) -> int:
    """Those with a word that the erased rows held, and no other does. Returns their number."""
    with changing(derived.store) as memory:
        before = memory.alerts
        if texts := {text for alert in before for text in _texts(alert)}:
            quoting = with_tables(
                derived, WORD_TABLES, lambda connection: _quoting(connection, texts, digests)
            )
            memory.alerts = tuple(alert for alert in before if quoting.isdisjoint(_texts(alert)))
        forget_damaged(derived.store)
        return len(before) - len(memory.alerts)


def _texts(alert: Alert) -> list[str]:
    """A built-in rule says nothing of a run but its id, in the link."""
    links = [alert.link.removeprefix("/runs/")] if alert.link.startswith("/runs/") else []
    if alert.rule in Rules.model_fields:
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


def paraphrases_in(shelf: Shelf, replayed: Iterable[Fact]) -> list[str]:
    """The names of the kept paraphrases that these facts of replays were told."""
    turns = (each for each in map(read_replay_fact, replayed) if isinstance(each, ReplayedTurn))
    told = {turn.cue.message for turn in turns}
    kept = shelf.listing("paraphrases") if told else []
    advice = "Delete it, and run this again."
    return [each.name for each in kept if read_note(shelf, each.name, orjson.loads, advice) in told]
