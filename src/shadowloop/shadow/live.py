"""The shadow role of `serve`. One process at a time finds the work, and with Kafka all do it."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Self

from shadowloop.assembly.derived import Derived
from shadowloop.records.kafka_settings import KafkaSettings
from shadowloop.shadow.background import in_background
from shadowloop.shadow.following import Following, judges_of
from shadowloop.shadow.pairings import pairings_of
from shadowloop.shadow.reference_models import ServedModels
from shadowloop.shadow.served import DISPATCH_LOCK, announce, served_digests
from shadowloop.shadow.sharing.dispatcher import Send
from shadowloop.shadow.worker import mirror_for
from shadowloop.store.committer import Committer
from shadowloop.store.duty import Duty, Held, holding

if TYPE_CHECKING:
    from shadowloop.shadow.sharing.inbox import Inbox


class LiveShadows:
    def __init__(
        self, derived: Derived, committer: Committer, kafka: KafkaSettings | None, *, is_alone: bool
    ) -> None:
        """Raises `InputError` for a candidate or judge that cannot be run as configured."""
        self._derived = derived
        self._committer = committer
        self._is_alone = is_alone
        self._kafka = kafka
        self._inbox: Inbox | None = None
        self._send: Send | None = None
        self._served = ServedModels()
        self._parts = ExitStack()
        config = derived.config
        for agent in config.agents:
            for pairing in pairings_of(agent, config, None):
                mirror_for(pairing, config, self._served)
            judges_of(derived, committer, agent, self._served)

    def __enter__(self) -> Self:
        derived, config = self._derived, self._derived.config
        if self._kafka and any(pairings_of(agent, config, None) for agent in config.agents):
            self._share(self._kafka)
        if served_digests(derived.config):
            take = partial(holding, derived.store, DISPATCH_LOCK)
            self._parts.enter_context(Duty(derived.store, "shadowing", take, self._follow))
        elif not self._is_alone:
            announce(derived.config, self._committer, "took_over")
        return self

    def __exit__(self, *_: object) -> None:
        self._parts.close()

    def lag(self) -> Mapping[int, int]:
        """For each of this worker's partitions of the shadow topic, the messages not committed."""
        return self._inbox.lag if self._inbox else {}

    def _share(self, kafka: KafkaSettings) -> None:
        from shadowloop.shadow.sharing import crew, inbox, topic

        self._send = self._parts.enter_context(topic.Outbox(kafka)).send
        self._inbox = self._parts.enter_context(inbox.Inbox(kafka))
        work = crew.Crew(self._derived, self._committer, self._inbox, self._served).run
        self._parts.enter_context(in_background("shadow work", work))

    @contextmanager
    def _follow(self, held: Held) -> Iterator[None]:
        if not self._is_alone:
            announce(self._derived.config, self._committer, "took_over")
        following = Following(self._derived, self._committer, held, self._send, self._served)
        with in_background("shadows", following.run):
            yield
