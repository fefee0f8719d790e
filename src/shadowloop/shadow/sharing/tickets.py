"""Messages are finished in any order, and a partition's offset passes only the finished ones."""

import threading
from collections.abc import Collection
from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class Ticket:
    """It is open until its work is durable, or its partition goes to another worker."""

    offset: int
    is_open: bool = True


class Tickets:
    """Any thread may call it, or close a ticket."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._issued: dict[int, list[Ticket]] = {}
        self._next: dict[int, int] = {}

    def issue(self, partition: int, offset: int) -> Ticket:
        ticket = Ticket(offset)
        with self._lock:
            self._issued.setdefault(partition, []).append(ticket)
            self._next[partition] = offset + 1
        return ticket

    def keep_only(self, partitions: Collection[int]) -> None:
        with self._lock:
            for partition in self._issued.keys() - set(partitions):
                del self._next[partition]
                for ticket in self._issued.pop(partition):
                    ticket.is_open = False

    def offsets(self) -> dict[int, int]:
        """For each partition, where another worker would have to begin."""
        with self._lock:
            for tickets in self._issued.values():
                tickets[:] = [ticket for ticket in tickets if ticket.is_open]
            return {
                partition: min((each.offset for each in tickets), default=self._next[partition])
                for partition, tickets in self._issued.items()
            }

    def any_open(self) -> bool:
        with self._lock:
            return any(each.is_open for tickets in self._issued.values() for each in tickets)
