"""Choosing the traces to remove, by age or by the ids that `erase` was given."""

import shlex
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal, TypeVar

import orjson

from shadowloop.records.errors import DamageError, InputError, counted
from shadowloop.records.privacy import holds_shared_mask, mask_kinds
from shadowloop.rules.masking.masker import Masker
from shadowloop.rules.masking.names import FieldRole, role_of
from shadowloop.sandbox.scratch import scratch_folder
from shadowloop.server.alerts.alert import Alert
from shadowloop.server.alerts.state import changing, forget_damaged, read_memory
from shadowloop.server.analytics.queries import Connection, Row, with_tables
from shadowloop.server.config.root import Config
from shadowloop.server.facts.fact import Fact
from shadowloop.server.facts.replays import ReplayedTurn, read_replay_fact
from shadowloop.server.ingest.masking import key_for, masker_for
from shadowloop.server.pipeline.assembler import locate_traces, look_up, when_current
from shadowloop.server.pipeline.subjects import (
    ANY_AGENT,
    NO_AGENT,
    conversation_name,
    masked_name,
    user_name,
)
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.retention.requests import (
    WORD_TABLES,
    Erasure,
    RemovalRequest,
    RetentionPeriod,
    order_for,
    select,
)
from shadowloop.server.storage.backend import StorageBackend, StorageEntry
from shadowloop.server.storage.fact_reader import FactReader, Watermarks
from shadowloop.server.storage.state_files import FOREVER, is_only_mask_key, read_state
from shadowloop.server.storage.store import Store


def quotable_words(warehouse: Warehouse, connection: Connection) -> list[str]:
    """Return digests of the words in the leaving rows, and of the parts of them in alerts."""
    select(connection, "words")
    found = select(connection, "leaving_words")
    with suppress(DamageError):  # such a state is deleted whole
        alerts = read_memory(warehouse.store).alerts
        if texts := [text for alert in alerts if alert.may_quote_content for text in _texts(alert)]:
            rules = " ".join(rule.query for rule in warehouse.config.alerts.sql.values())
            found += select(connection, "leaving_word_parts", texts=texts, rules=rules)
    return [row["digest"] for row in found]


def drop_quoting_alerts(warehouse: Warehouse, digests: Collection[str]) -> int:
    """Those with a word that the erased rows held, and no other does. Returns their number."""
    with changing(warehouse.store) as memory:
        before = memory.alerts
        if texts := {text for alert in before for text in _texts(alert)}:
            quoting = with_tables(
                warehouse, WORD_TABLES, lambda connection: _quoting(connection, texts, digests)
            )
            memory.alerts = tuple(alert for alert in before if quoting.isdisjoint(_texts(alert)))
        memory.erasures += 1
        forget_damaged(warehouse.store)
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


def paraphrases_in(backend: StorageBackend, replayed: Iterable[Fact]) -> list[str]:
    """The names of the kept paraphrases that these facts of replays were told."""
    turns = (each for each in map(read_replay_fact, replayed) if isinstance(each, ReplayedTurn))
    told = {turn.cue.message for turn in turns}
    kept = backend.listing("paraphrases") if told else []
    advice = "Delete it, and run this again."
    return [
        each.name for each in kept if read_state(backend, each.name, orjson.loads, advice) in told
    ]


def drop_expiring_paraphrases(warehouse: Warehouse, expiring: Collection[str]) -> None:
    """Delete the paraphrases that only these traces were told.

    An erasure finds a paraphrase by its trials, so none may outlast them.
    """
    backend = warehouse.store.backend
    if not backend.listing("paraphrases"):
        return
    rows = with_tables(warehouse, ["replay_trials"], lambda each: select(each, "trials"))
    trials = {row["trace_id"] for row in rows}

    def told_to(traces: Collection[str]) -> set[str]:
        facts = FactReader(warehouse.store).of_traces(locate_traces(warehouse, traces))
        return set(paraphrases_in(backend, (fact for fact in facts if fact.kind == "replay")))

    if names := told_to(trials.intersection(expiring)):
        backend.delete(map(StorageEntry, names - told_to(trials.difference(expiring))))


T = TypeVar("T")

_MAX_TRACES_AT_A_TIME = 50_000
_ORDER_TABLES = ("traces", "index", "charges", "judge_charges", "runs")


@dataclass(frozen=True)
class TraceSelection:
    """`conversations` have `agent`, `id`, and their numbers of `runs` and `shadow_runs`."""

    order: RemovalRequest
    conversations: list[Row]


def choose_erased(
    warehouse: Warehouse, asked: Erasure, *, is_first: bool = False
) -> TraceSelection:
    """With `is_first`, a user's traces go whatever their senders' clocks say."""

    def choose(connection: Connection, known_to: Watermarks) -> TraceSelection:
        until_ns = FOREVER if is_first else asked.asked_ns
        found = [row for row in _named(connection, asked.users) if row["began_ns"] <= until_ns]
        names = {*asked.names, *(name for row in found for name in row["conversations"])}
        found += _named(connection, names)
        dependents = {name for row in found for name in row["dependents"]}
        traces = {row["trace_id"] for row in (*found, *_named(connection, dependents))}

        order = order_for(connection, traces, known_to)
        words = quotable_words(warehouse, connection)
        erasure = Erasure(asked.asked_ns, sorted(names | dependents | traces), asked.users, words)
        return TraceSelection(replace(order, erasure=erasure), select(connection, "conversations"))

    return _read(warehouse, choose, (*_ORDER_TABLES, *WORD_TABLES))


def choose_expired(
    warehouse: Warehouse, kept: RetentionPeriod, *, at_once: bool = False
) -> TraceSelection:
    """Of very many only the oldest, unless all are wanted `at_once`."""
    most = sys.maxsize if at_once else _MAX_TRACES_AT_A_TIME

    def choose(connection: Connection, known_to: Watermarks) -> TraceSelection:
        found = select(connection, "expired", cutoff=kept.cutoff, now=kept.now, most=most)
        order = order_for(connection, [row["trace_id"] for row in found], known_to)
        return TraceSelection(order, select(connection, "conversations"))

    return _read(warehouse, choose, _ORDER_TABLES)


def arrivals_s(warehouse: Warehouse, stretch_s: float) -> list[float]:
    """Return, in order, the first and last time that a trace came in each stretch of time."""

    def choose(connection: Connection, _: Watermarks) -> list[float]:
        return [row["at_s"] for row in select(connection, "arrivals", stretch_s=stretch_s)]

    return _read(warehouse, choose, ("traces",))


def conversations_named(
    warehouse: Warehouse, names: Collection[str], but: Collection[str] = ()
) -> list[str]:
    """Return the ids of the conversations with one of these names, outside the traces in `but`."""

    def choose(connection: Connection, _: Watermarks) -> list[str]:
        found = select(connection, "named_conversations", names=list(names), but=list(but))
        return [row["id"] for row in found]

    return _read(warehouse, choose, ("traces", "runs")) if names else []


def returned_names(warehouse: Warehouse) -> list[str]:
    """Of the traces that assembly has set aside, since they came after their erasure."""
    found = look_up(warehouse, "traces", "erased_as", ["name", "user"])
    of_users = (row["conversations"] for row in found if row["erased_as"] == "user")
    return sorted({row["trace_id"] for row in found}.union(*of_users))


def _named(connection: Connection, names: Collection[str]) -> list[Row]:
    return select(connection, "named", names=list(names)) if names else []


def _read(
    warehouse: Warehouse, choose: Callable[[Connection, Watermarks], T], tables: Collection[str]
) -> T:
    def attempt(connection: Connection, reached: Watermarks) -> T:
        # By default DuckDB spills to the working directory, where a killed process leaves it.
        connection.execute("SET temp_directory = ?", [str(spill)])
        return choose(connection, reached)

    with scratch_folder() as spill:
        return when_current(
            warehouse,
            lambda reached: warehouse.read(lambda each: attempt(each, reached), tables, reached),
        )


_MAX_LISTED = 10


@dataclass(frozen=True)
class TypedId:
    """The id of a user or a conversation, with what masks may have made of it."""

    of: Literal["user", "conversation"]
    typed: str
    agent: str | None
    pseudonyms: frozenset[str]
    """Forms under this key that stand for this id alone."""
    ambiguous: frozenset[str]
    """Forms under this key that another id may have too."""
    kinds: frozenset[str]
    """The kinds of mask that it may have got, with any key or none."""

    @property
    def names(self) -> list[str]:
        """The names by which its traces, and nobody else's, are found."""
        return self._names({self.typed, self.typed.strip(), *self.pseudonyms})

    def is_under_pseudonym(self, warehouse: Warehouse) -> bool:
        """Return whether the store holds one of its pseudonyms, which proves the key."""
        return bool(conversations_named(warehouse, self._names(self.pseudonyms)))

    def doubts(
        self, warehouse: Warehouse, found: list[str], *, is_key_proven: bool
    ) -> Iterator[str]:
        """Yield each reason why the store may hold more of it than the traces that were `found`."""

        def left(names: list[str]) -> list[str]:
            return conversations_named(warehouse, names, but=found)

        def masked(kind: str, has_key: bool) -> list[str]:
            agents = (self.agent, NO_AGENT) if self.agent else (ANY_AGENT,)
            return left([masked_name(self.of, kind, has_key, agent) for agent in agents])

        privacy = warehouse.config.privacy
        key, cannot = key_for(privacy), f'Cannot tell whether the {self.of} "{self.typed}" is in'
        for kind in sorted(self.kinds):
            if shared := masked(kind, has_key=False):
                yield (
                    f"{cannot} {_listed(shared)}: their {self.of} was masked without a key, so "
                    "they may be other people's. Erase the right ones with --conversation."
                )
            if is_key_proven or (key and is_only_mask_key(warehouse.store.backend, key)):
                continue
            if keyed := masked(kind, has_key=True):
                advice = (
                    f"None matches under the key in {privacy.key_env}, but the store does not "
                    "show that they were all masked with that key. If they were, nothing is "
                    "left to erase. Otherwise run this again with each other key."
                    if key
                    else f"Set {privacy.key_env} to the key that they were masked with."
                )
                yield (
                    f"{cannot} {counted(len(keyed), 'conversation')} whose {self.of} has a "
                    f"pseudonym. {advice}"
                )
        for form in sorted(self.ambiguous):
            if alike := left(self._names({form})):
                yield (
                    f"{cannot} {_listed(alike)}: their pseudonym stands for every phone number "
                    "that ends in the same nine digits. If they are the right ones, erase them "
                    f"with --{self.of} {shlex.quote(form)}."
                )

    def _names(self, forms: set[str] | frozenset[str]) -> list[str]:
        if self.of == "user":
            return [user_name(form, self.agent or ANY_AGENT) for form in sorted(forms)]
        agents = (self.agent, NO_AGENT) if self.agent else (ANY_AGENT,)
        return [conversation_name(form, agent) for form in sorted(forms) for agent in agents]


def typed_id(
    of: Literal["user", "conversation"], typed: str, agent: str | None, config: Config
) -> TypedId:
    """Return an id with its masks under these settings, and under those that an SDK may have."""
    text = typed.strip()
    if not text:
        raise InputError("an id is empty")
    if holds_shared_mask(text):
        raise InputError(f'"{typed}" is a mask without a key, which stands for many people')
    privacy = config.privacy
    widest = replace(privacy, secrets=True, cards=True, emails=True, phones=True)
    own = config.attributes.user if of == "user" else config.attributes.conversation
    certain, possible = set(), set()
    for masker in (masker_for(privacy), Masker(widest, key_for(privacy))):
        # Earlier releases masked an id that has a card's form, as an SDK still does in an
        # attribute that it cannot know for an id.
        for each in (text, masker.without_card_shapes(text)):
            certain.add(masker.attribute("", each, FieldRole.SUBJECT))
            possible |= {masker.text(each), masker.attribute(own or "", each, role_of(own or ""))}
    forms = (certain | possible) - {text}
    keyed = {form for form in forms if not holds_shared_mask(form)}
    ambiguous = {form for form in keyed - certain if ("phone", True) in mask_kinds(form)}
    kinds = {kind for form in forms for kind, _ in mask_kinds(form)}
    return TypedId(
        of, typed, agent, frozenset(keyed - ambiguous), frozenset(ambiguous), frozenset(kinds)
    )


def _listed(conversations: list[str]) -> str:
    more = ", ..." if len(conversations) > _MAX_LISTED else ""
    shown = ", ".join(conversations[:_MAX_LISTED])
    return f"{counted(len(conversations), 'conversation')} ({shown}{more})"
