"""`erase`: removing all that the store and its dead letters hold of some conversations or users."""

import time
from collections.abc import Collection
from typing import NamedTuple

from shadowloop.records.kafka import KafkaSettings
from shadowloop.server.facts.outcomes import DEAD_LETTER_REASON
from shadowloop.server.ingest.masking import key_for
from shadowloop.server.pipeline.assembler import look_up
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.retention.remover import RemovalCounts, inspect, removing
from shadowloop.server.retention.requests import Erasure
from shadowloop.server.retention.selection import TraceSelection, choose_erased, typed_id
from shadowloop.server.storage.state_files import record_mask_key


class DeadLetterErasure(NamedTuple):
    """`letters` is how many were emptied, or None where the topic was not searched.

    `problem` then says why not, if the store has counted a dead letter.
    """

    letters: int | None
    problem: str | None = None


def erase_dead_letters(
    warehouse: Warehouse, settings: KafkaSettings | None, ids: Collection[str], *, dry_run: bool
) -> DeadLetterErasure:
    """Empty the dead letters that hold one of these ids, or a trace that has been erased."""
    problem = "name the brokers with --kafka"
    if settings:
        from shadowloop.server.receivers.kafka.dead_letters import empty_dead_letters, is_about

        erased = warehouse.erased.current()
        try:
            # Or one erasure could write again a letter that another has just emptied.
            with warehouse.store.lock("removals"):
                letters = empty_dead_letters(
                    settings, lambda letter: is_about(letter, ids, erased), dry_run=dry_run
                )
            return DeadLetterErasure(letters)
        except ConnectionError as error:
            problem = str(error)
    has_any = look_up(warehouse, "rejections", "reason", [DEAD_LETTER_REASON])
    return DeadLetterErasure(None, problem if has_any else None)


def erase(
    warehouse: Warehouse,
    *,
    conversations: Collection[str] = (),
    users: Collection[str] = (),
    agent: str | None = None,
    dry_run: bool = False,
) -> RemovalCounts:
    """Returns once nothing of them is left in the store's files, but for the tally's `doubts`."""
    ids = [typed_id("conversation", each, agent, warehouse.config) for each in conversations]
    ids += [typed_id("user", each, agent, warehouse.config) for each in users]
    names = [name for each in ids if each.of == "conversation" for name in each.names]
    of_users = [name for each in ids if each.of == "user" for name in each.names]
    asked, tally = Erasure(time.time_ns(), names, of_users), RemovalCounts()

    def choose() -> TraceSelection:
        choice = choose_erased(warehouse, asked, is_first=True)
        is_proven = any(each.is_under_pseudonym(warehouse) for each in ids)
        for each in ids:
            tally.doubts += each.doubts(warehouse, choice.order.traces, is_key_proven=is_proven)
        if is_proven and not dry_run:
            record_mask_key(warehouse.store.backend, key_for(warehouse.config.privacy))
        return choice

    if dry_run:
        inspect(warehouse, choose(), tally)
        return tally
    with removing(warehouse) as remover:
        remover.remove(choose(), tally)
    return tally
