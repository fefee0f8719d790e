"""The forms in which the store may hold an id that was given to `erase`."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from shadowloop.assembly.derived import Derived
from shadowloop.assembly.subjects import (
    ANY_AGENT,
    NO_AGENT,
    conversation_name,
    masked_name,
    user_name,
)
from shadowloop.collector.removal.selection import conversations_named
from shadowloop.ingest.masked_facts import key_for, masker_for
from shadowloop.records.config import Config
from shadowloop.records.errors import InputError
from shadowloop.records.privacy import holds_shared_mask, mask_kinds
from shadowloop.records.words import counted
from shadowloop.rules.masking import Masker
from shadowloop.rules.sensitive.names import Role, role_of
from shadowloop.store.mask_keys import is_only_key

_MOST_LISTED = 10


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

    def is_under_pseudonym(self, derived: Derived) -> bool:
        """Return whether the store holds one of its pseudonyms, which proves the key."""
        return bool(conversations_named(derived, self._names(self.pseudonyms)))

    def doubts(self, derived: Derived, found: list[str], *, is_key_proven: bool) -> Iterator[str]:
        """Yield each reason why the store may hold more of it than the traces that were `found`."""

        def left(names: list[str]) -> list[str]:
            return conversations_named(derived, names, but=found)

        def masked(kind: str, has_key: bool) -> list[str]:
            agents = (self.agent, NO_AGENT) if self.agent else (ANY_AGENT,)
            return left([masked_name(self.of, kind, has_key, agent) for agent in agents])

        privacy = derived.config.privacy
        key, cannot = key_for(privacy), f'Cannot tell whether the {self.of} "{self.typed}" is in'
        for kind in sorted(self.kinds):
            if shared := masked(kind, has_key=False):
                yield (
                    f"{cannot} {_listed(shared)}: their {self.of} was masked without a key, so "
                    "they may be other people's. Erase the right ones with --conversation."
                )
            if is_key_proven or (key and is_only_key(derived.store.shelf, key)):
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
            certain.add(masker.attribute("", each, Role.SUBJECT))
            possible |= {masker.text(each), masker.attribute(own or "", each, role_of(own or ""))}
    forms = (certain | possible) - {text}
    keyed = {form for form in forms if not holds_shared_mask(form)}
    ambiguous = {form for form in keyed - certain if ("phone", True) in mask_kinds(form)}
    kinds = {kind for form in forms for kind, _ in mask_kinds(form)}
    return TypedId(
        of, typed, agent, frozenset(keyed - ambiguous), frozenset(ambiguous), frozenset(kinds)
    )


def _listed(conversations: list[str]) -> str:
    more = ", ..." if len(conversations) > _MOST_LISTED else ""
    shown = ", ".join(conversations[:_MOST_LISTED])
    return f"{counted(len(conversations), 'conversation')} ({shown}{more})"
