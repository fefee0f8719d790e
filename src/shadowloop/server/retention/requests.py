"""A removal request, which is written to the store before it is carried out.

Every step of a removal can be repeated, so the next process can finish one after a crash.
"""

import time
import uuid
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from pydantic import TypeAdapter

from shadowloop.server.analytics.queries import Connection, Queries, Row, fetch_rows
from shadowloop.server.facts.outcomes import ChargeFact, utc_day
from shadowloop.server.pipeline.warehouse import decode_locations
from shadowloop.server.storage.backend import Lock, StorageBackend, StorageEntry
from shadowloop.server.storage.fact_reader import Watermarks
from shadowloop.server.storage.state_files import REMOVALS, read_state, write_state

_SQL = Queries("shadowloop.server.retention")

WORD_TABLES = (
    "runs",
    "steps",
    "tool_calls",
    "findings",
    "shadow_steps",
    "judged_runs",
    "reviews",
    "feedback",
)
"""The tables that `words.sql` reads."""

_REQUEST_FILE = f"{REMOVALS}/order.json"


@dataclass(frozen=True)
class Erasure:
    """The part of a removal request that only an erasure has.

    Names and words are digests, as in `server/pipeline/subjects.py`.
    """

    asked_ns: int
    names: list[str]
    """The names that are refused for ever."""

    users: list[str]
    """The users whose traces are refused if they began before `asked_ns`."""

    words: list[str] = field(default_factory=list)
    """The words by which alerts that quote the erased rows are found."""

    notes: list[str] = field(default_factory=list)
    """The files to delete with the traces."""


@dataclass(frozen=True)
class RemovalRequest:
    """One removal. The field names are stored."""

    id: str
    traces: list[str]
    commits: dict[str, list[int]]
    """For each writer, the commits up to `known_to` that hold facts of the traces."""

    known_to: dict[str, int]
    """For each writer, the last commit that had been assembled when the traces were chosen."""

    charges: list[ChargeFact]
    """What the traces count against today's budgets, which must outlast them."""

    erasure: Erasure | None = None


_REQUEST_CODEC = TypeAdapter(RemovalRequest)


def build_request(
    connection: Connection, traces: Collection[str], known_to: Watermarks
) -> RemovalRequest:
    """Return a request to remove `traces`.

    It leaves the table `removed_traces` on the connection.
    """
    request_id = uuid.uuid4().hex
    select(connection, "removed_traces", traces=list(traces))
    commits = defaultdict(set)
    for row in select(connection, "places"):
        for place in decode_locations(row["places"]):
            commits[place.writer].add(place.commit)
    charges = select(connection, "charges", today=utc_day(time.time_ns()))
    return RemovalRequest(
        request_id,
        sorted(traces),
        {writer: sorted(numbers) for writer, numbers in commits.items()},
        dict(known_to),
        [ChargeFact(removal=request_id, **row) for row in charges],
    )


def unfinished_request(backend: StorageBackend) -> RemovalRequest | None:
    """Return the request that a crash left unfinished, if there is one."""
    advice = "Delete it and the store's derived/ folder, and repeat the last `erase`."
    return read_state(backend, _REQUEST_FILE, _REQUEST_CODEC.validate_json, advice)


def write_request(backend: StorageBackend, request: RemovalRequest, lock: Lock) -> None:
    write_state(backend, _REQUEST_FILE, _REQUEST_CODEC.dump_json(request), lock)


def delete_request(backend: StorageBackend) -> None:
    backend.discard_drafts(REMOVALS)
    backend.delete([StorageEntry(_REQUEST_FILE)])


def select(connection: Connection, name: str, **parameters: object) -> list[Row]:
    """Run one of this package's SQL files, and return its rows."""
    return fetch_rows(connection.execute(_SQL.text(name), parameters))
