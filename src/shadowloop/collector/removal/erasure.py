"""`erase`: remove all that the store holds of some conversations or users."""

import os
import time
from collections.abc import Collection, Iterator
from dataclasses import replace

from shadowloop.assembly.derived import Derived
from shadowloop.assembly.subjects import ANY_AGENT, NO_AGENT, conversation_name, user_name
from shadowloop.collector.removal.orders import Erasure
from shadowloop.collector.removal.remover import Tally, inspect, removing
from shadowloop.collector.removal.selection import choose_erased
from shadowloop.ingest.masked_facts import masker_for
from shadowloop.records.config import Config
from shadowloop.records.errors import InputError
from shadowloop.records.privacy import holds_shared_mask
from shadowloop.rules.masking import Masker


def erase(
    derived: Derived,
    *,
    conversations: Collection[str] = (),
    users: Collection[str] = (),
    agent: str | None = None,
    dry_run: bool = False,
) -> Tally:
    """Returns once nothing of them is left in the store's files."""
    config = derived.config
    names = [
        conversation_name(spelling, each)
        for spelling in _spellings(conversations, config, config.attributes.conversation)
        for each in ((agent, NO_AGENT) if agent else (ANY_AGENT,))
    ]
    of_users = [
        user_name(spelling, agent or ANY_AGENT)
        for spelling in _spellings(users, config, config.attributes.user)
    ]
    asked, tally = Erasure(time.time_ns(), names, of_users), Tally()
    if dry_run:
        inspect(derived, choose_erased(derived, asked, is_first=True), tally)
        return tally
    with removing(derived) as remover:
        remover.remove(choose_erased(derived, asked, is_first=True), tally)
    return tally


def _spellings(ids: Collection[str], config: Config, attribute: str | None) -> Iterator[str]:
    """Each id as it was typed, and as masks may have changed it, here or in the SDK."""
    privacy = config.privacy
    key = os.environ.get(privacy.key_env, "").strip()
    maskers = [masker_for(privacy), Masker(replace(privacy, emails=True, phones=True), key)]
    for typed in ids:
        if not typed.strip():
            raise InputError("an id is empty")
        if holds_shared_mask(typed):
            raise InputError(f'"{typed}" is a mask without a key, which stands for many people')
        forms = {typed, typed.strip()}
        for masker in maskers:
            forms |= {masker.attribute(name, typed.strip()) for name in ("", attribute or "")}
        yield from (form for form in forms if not holds_shared_mask(form))
