"""`erase`: removing all that the store and its dead letters hold of some conversations or users."""

import shlex
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from shadowloop.records.errors import InputError, counted
from shadowloop.records.kafka import KafkaSettings
from shadowloop.records.privacy import contains_shared_mask, mask_kinds
from shadowloop.rules.masking.masker import Masker
from shadowloop.rules.masking.names import FieldRole, role_of
from shadowloop.server.config.root import Config
from shadowloop.server.facts.outcomes import DEAD_LETTER_REASON
from shadowloop.server.ingest.masking import key_for, masker_for
from shadowloop.server.pipeline.assembler import look_up
from shadowloop.server.pipeline.subjects import (
    ANY_AGENT,
    NO_AGENT,
    conversation_name,
    masked_name,
    user_name,
)
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.retention.remover import RemovalCounts, count_selection, open_remover
from shadowloop.server.retention.requests import Erasure
from shadowloop.server.retention.selection import TraceSelection, conversations_named, select_erased
from shadowloop.server.storage.state_files import is_only_mask_key, record_mask_key

_MAX_LISTED = 10


class DeadLetterErasure(NamedTuple):
    """The result of erasing from Kafka's dead letters."""

    letters: int | None
    """How many were emptied, or None if the topic was not searched."""

    problem: str | None = None
    """Why it was not searched, if the store has counted any dead letter."""


def erase(
    warehouse: Warehouse,
    *,
    conversations: Collection[str] = (),
    users: Collection[str] = (),
    agent: str | None = None,
    dry_run: bool = False,
) -> RemovalCounts:
    """Erase these conversations and users, and return what was removed.

    When it returns, the store's files hold nothing of them, except as the result's `doubts` say.
    """
    ids = [erasure_id("conversation", typed, agent, warehouse.config) for typed in conversations]
    ids += [erasure_id("user", typed, agent, warehouse.config) for typed in users]
    names = [name for subject in ids if subject.of == "conversation" for name in subject.names]
    user_names = [name for subject in ids if subject.of == "user" for name in subject.names]
    erasure, counts = Erasure(time.time_ns(), names, user_names), RemovalCounts()

    def choose() -> TraceSelection:
        selection = select_erased(warehouse, erasure, is_first=True)
        is_proven = any(subject.is_under_pseudonym(warehouse) for subject in ids)
        for subject in ids:
            counts.doubts += subject.doubts(
                warehouse, selection.request.traces, is_key_proven=is_proven
            )
        if is_proven and not dry_run:
            record_mask_key(warehouse.store.backend, key_for(warehouse.config.privacy))
        return selection

    if dry_run:
        count_selection(warehouse, choose(), counts)
        return counts
    with open_remover(warehouse) as remover:
        remover.remove(choose(), counts)
    return counts


def erase_dead_letters(
    warehouse: Warehouse, settings: KafkaSettings | None, ids: Collection[str], *, dry_run: bool
) -> DeadLetterErasure:
    """Empty the dead letters that hold one of these ids, or a trace that has been erased."""
    problem = "name the brokers with --kafka"
    if settings:
        from shadowloop.server.receivers.kafka.dead_letters import empty_dead_letters, is_about

        erased = warehouse.erased.current()
        try:
            # Without the lock, one erasure could write again a letter that another has just
            # emptied.
            with warehouse.store.lock("removals"):
                letters = empty_dead_letters(
                    settings, lambda letter: is_about(letter, ids, erased), dry_run=dry_run
                )
            return DeadLetterErasure(letters)
        except ConnectionError as error:
            problem = str(error)
    has_any = look_up(warehouse, "rejections", "reason", [DEAD_LETTER_REASON])
    return DeadLetterErasure(None, problem if has_any else None)


@dataclass(frozen=True)
class ErasureId:
    """The id of a user or a conversation, with what masks may have made of it."""

    of: Literal["user", "conversation"]
    typed: str
    """The id as it was given on the command line."""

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
            return conversations_named(warehouse, names, excluding=found)

        def masked(kind: str, has_key: bool) -> list[str]:
            agents = (self.agent, NO_AGENT) if self.agent else (ANY_AGENT,)
            return left([masked_name(self.of, kind, has_key, agent) for agent in agents])

        privacy = warehouse.config.privacy
        key, cannot = key_for(privacy), f'Cannot tell whether the {self.of} "{self.typed}" is in'
        for kind in sorted(self.kinds):
            if shared := masked(kind, has_key=False):
                yield (
                    f"{cannot} {_describe(shared)}: their {self.of} was masked without a key, so "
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
                    f"{cannot} {_describe(alike)}: their pseudonym stands for every phone number "
                    "that ends in the same nine digits. If they are the right ones, erase them "
                    f"with --{self.of} {shlex.quote(form)}."
                )

    def _names(self, forms: set[str] | frozenset[str]) -> list[str]:
        if self.of == "user":
            return [user_name(form, self.agent or ANY_AGENT) for form in sorted(forms)]
        agents = (self.agent, NO_AGENT) if self.agent else (ANY_AGENT,)
        return [conversation_name(form, agent) for form in sorted(forms) for agent in agents]


def erasure_id(
    of: Literal["user", "conversation"], typed: str, agent: str | None, config: Config
) -> ErasureId:
    """Return an id with its masks under these settings, and under those that an SDK may have."""
    text = typed.strip()
    if not text:
        raise InputError("an id is empty")
    if contains_shared_mask(text):
        raise InputError(f'"{typed}" is a mask without a key, which stands for many people')
    privacy = config.privacy
    widest = replace(privacy, secrets=True, cards=True, emails=True, phones=True)
    attribute = config.attributes.user if of == "user" else config.attributes.conversation
    certain, possible = set(), set()
    for masker in (masker_for(privacy), Masker(widest, key_for(privacy))):
        # Earlier releases masked an id that has a card's form, as an SDK still does in an
        # attribute that it cannot know for an id.
        for form in (text, masker.without_card_shapes(text)):
            certain.add(masker.attribute("", form, FieldRole.SUBJECT))
            possible |= {
                masker.text(form),
                masker.attribute(attribute or "", form, role_of(attribute or "")),
            }
    forms = (certain | possible) - {text}
    keyed = {form for form in forms if not contains_shared_mask(form)}
    ambiguous = {form for form in keyed - certain if ("phone", True) in mask_kinds(form)}
    kinds = {kind for form in forms for kind, _ in mask_kinds(form)}
    return ErasureId(
        of, typed, agent, frozenset(keyed - ambiguous), frozenset(ambiguous), frozenset(kinds)
    )


def _describe(conversations: list[str]) -> str:
    more = ", ..." if len(conversations) > _MAX_LISTED else ""
    shown = ", ".join(conversations[:_MAX_LISTED])
    return f"{counted(len(conversations), 'conversation')} ({shown}{more})"
