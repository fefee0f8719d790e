"""The part of an erasure that lies in Kafka's dead-letter topic."""

from collections.abc import Collection
from typing import NamedTuple

from shadowloop.assembly.assembler import look_up
from shadowloop.assembly.derived import Derived
from shadowloop.records.kafka_settings import KafkaSettings
from shadowloop.records.outcomes import DEAD_LETTER_REASON


class DeadLetterErasure(NamedTuple):
    """`letters` is how many were emptied, or None where the topic was not searched.

    `problem` then says why not, if the store has counted a dead letter.
    """

    letters: int | None
    problem: str | None = None


def erase_dead_letters(
    derived: Derived, settings: KafkaSettings | None, ids: Collection[str], *, dry_run: bool
) -> DeadLetterErasure:
    """Empty the dead letters that hold one of these ids, or a trace that has been erased."""
    problem = "name the brokers with --kafka"
    if settings:
        from shadowloop.collector.kafka.erasure import empty_dead_letters, is_about

        erased = derived.erased.current()
        try:
            # Or one erasure could write again a letter that another has just emptied.
            with derived.store.lock("removals"):
                letters = empty_dead_letters(
                    settings, lambda letter: is_about(letter, ids, erased), dry_run=dry_run
                )
            return DeadLetterErasure(letters)
        except ConnectionError as error:
            problem = str(error)
    has_any = look_up(derived, "rejections", "reason", [DEAD_LETTER_REASON])
    return DeadLetterErasure(None, problem if has_any else None)
