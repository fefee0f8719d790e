"""Copies outside the facts and the tables: in alerts, and in a replay's paraphrases."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from datetime import datetime

import orjson

from shadowloop.alerts.alert import Alert
from shadowloop.alerts.state import changing, forget_damaged, read_memory
from shadowloop.analytics.queries import Connection, with_tables
from shadowloop.assembly.assembler import places_of
from shadowloop.assembly.derived import Derived
from shadowloop.collector.removal.queries import WORD_TABLES, select
from shadowloop.records.errors import DamageError
from shadowloop.records.facts import Fact
from shadowloop.records.replays import ReplayedTurn, read_replay_fact
from shadowloop.store.fact_reader import FactReader
from shadowloop.store.folder import Store
from shadowloop.store.notes import read_note
from shadowloop.store.shelf import Entry, Shelf


def quotable_words(derived: Derived, connection: Connection) -> list[str]:
    """Return digests of the words in the leaving rows, and of the parts of them in alerts."""
    select(connection, "words")
    found = select(connection, "leaving_words")
    with suppress(DamageError):  # such a state is deleted whole
        alerts = read_memory(derived.store).alerts
        if texts := [text for alert in alerts if alert.may_quote_content for text in _texts(alert)]:
            rules = " ".join(rule.query for rule in derived.config.alerts.sql.values())
            found += select(connection, "leaving_word_parts", texts=texts, rules=rules)
    return [row["digest"] for row in found]


def drop_quoting_alerts(derived: Derived, digests: Collection[str]) -> int:
    """Those with a word that the erased rows held, and no other does. Returns their number."""
    with changing(derived.store) as memory:
        before = memory.alerts
        if texts := {text for alert in before for text in _texts(alert)}:
            quoting = with_tables(
                derived, WORD_TABLES, lambda connection: _quoting(connection, texts, digests)
            )
            memory.alerts = tuple(alert for alert in before if quoting.isdisjoint(_texts(alert)))
        memory.erasures += 1
        forget_damaged(derived.store)
        return len(before) - len(memory.alerts)


def drop_old_alerts(store: Store, cutoff: datetime) -> None:
    """Forget the alerts that resolved before `cutoff`, once every channel has been told so."""

    def is_old(alert: Alert) -> bool:
        is_told = all(each.told == "resolved" for each in alert.deliveries.values())
        return alert.state == "resolved" and alert.since < cutoff and is_told

    with changing(store) as memory:
        memory.alerts = tuple(alert for alert in memory.alerts if not is_old(alert))


def _texts(alert: Alert) -> list[str]:
    """A built-in rule says nothing of a run but its id, in the link."""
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


def paraphrases_in(shelf: Shelf, replayed: Iterable[Fact]) -> list[str]:
    """The names of the kept paraphrases that these facts of replays were told."""
    turns = (each for each in map(read_replay_fact, replayed) if isinstance(each, ReplayedTurn))
    told = {turn.cue.message for turn in turns}
    kept = shelf.listing("paraphrases") if told else []
    advice = "Delete it, and run this again."
    return [each.name for each in kept if read_note(shelf, each.name, orjson.loads, advice) in told]


def drop_expiring_paraphrases(derived: Derived, expiring: Collection[str]) -> None:
    """Delete the paraphrases that only these traces were told.

    An erasure finds a paraphrase by its trials, so none may outlast them.
    """
    shelf = derived.store.shelf
    if not shelf.listing("paraphrases"):
        return
    rows = with_tables(derived, ["replay_trials"], lambda each: select(each, "trials"))
    trials = {row["trace_id"] for row in rows}

    def told_to(traces: Collection[str]) -> set[str]:
        facts = FactReader(derived.store).of_traces(places_of(derived, traces))
        return set(paraphrases_in(shelf, (fact for fact in facts if fact.kind == "replay")))

    if names := told_to(trials.intersection(expiring)):
        shelf.delete(map(Entry, names - told_to(trials.difference(expiring))))
