"""`erase`: remove all that the store holds of some conversations or users."""

import time
from collections.abc import Collection

from shadowloop.assembly.derived import Derived
from shadowloop.collector.removal.orders import Erasure
from shadowloop.collector.removal.remover import Tally, inspect, removing
from shadowloop.collector.removal.selection import Choice, choose_erased
from shadowloop.collector.removal.typed_ids import typed_id
from shadowloop.ingest.masked_facts import key_for
from shadowloop.store.mask_keys import note_key


def erase(
    derived: Derived,
    *,
    conversations: Collection[str] = (),
    users: Collection[str] = (),
    agent: str | None = None,
    dry_run: bool = False,
) -> Tally:
    """Returns once nothing of them is left in the store's files, but for the tally's `doubts`."""
    ids = [typed_id("conversation", each, agent, derived.config) for each in conversations]
    ids += [typed_id("user", each, agent, derived.config) for each in users]
    names = [name for each in ids if each.of == "conversation" for name in each.names]
    of_users = [name for each in ids if each.of == "user" for name in each.names]
    asked, tally = Erasure(time.time_ns(), names, of_users), Tally()

    def choose() -> Choice:
        choice = choose_erased(derived, asked, is_first=True)
        is_proven = any(each.is_under_pseudonym(derived) for each in ids)
        for each in ids:
            tally.doubts += each.doubts(derived, choice.order.traces, is_key_proven=is_proven)
        if is_proven and not dry_run:
            note_key(derived.store.shelf, key_for(derived.config.privacy))
        return choice

    if dry_run:
        inspect(derived, choose(), tally)
        return tally
    with removing(derived) as remover:
        remover.remove(choose(), tally)
    return tally
