"""Where the tables for one version of the code and one configuration are kept."""

import copy
import logging
from collections.abc import Callable, Collection, Mapping
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import orjson
from duckdb import DuckDBPyConnection

from shadowloop.assembly.tables import SCHEMAS
from shadowloop.records.config import Config
from shadowloop.records.ids import derive_id
from shadowloop.store.erased import ErasedNote
from shadowloop.store.fact_reader import FactReader, Place, Watermarks
from shadowloop.store.folder import Store
from shadowloop.store.locks import Lock
from shadowloop.store.segments import Segments, last_revision

log = logging.getLogger(__name__)

T = TypeVar("T")

_JUDGING_PACKAGES = ("records", "rules", "store", "assembly")


class Progress(NamedTuple):
    """But for `revision`, values that mean nothing but that they change."""

    epoch: object  # when revisions start again, or old rows may have become pending work
    recordings: object  # when there may be new runs, and not with a shadow's own outcomes
    rows: object  # whenever any row may have
    revision: int  # rows still to come in this epoch have higher ones


class Derived:
    """A changed rule or setting gives another key, and so a rebuild from the facts."""

    def __init__(self, store: Store, config: Config, cluster: str | None = None) -> None:
        self.store = store
        self.config = config
        self.cluster = cluster  # the address of the Dask scheduler that assembles them, if any
        self.key = derive_id(code_version(), config.judgement)
        self.segments = Segments(store.shelf, self.key, SCHEMAS)
        self.erased = ErasedNote(store.shelf)
        self._said_missing: set[str] = set()

    def under(self, lock: Lock) -> "Derived":
        """The same tables, for changing while this lock is held and no longer."""
        guarded = copy.copy(self)
        guarded.segments = Segments(self.store.shelf, self.key, SCHEMAS, lock.check)
        return guarded

    def watermarks(self) -> Watermarks:
        """The last commit of each writer that the tables include."""
        done: Watermarks = self.segments.state().get("watermarks", {})
        return done

    def includes(self, goal: Watermarks) -> bool:
        return _includes(self.segments.state(), goal)

    def goal(self) -> tuple[Watermarks, bool]:
        """The store's watermarks, and whether the tables surely have them and are not stale.

        Every query asks this, so it lists the facts once and the tables once.
        """
        reader = FactReader(self.store)
        goal, state = reader.watermarks(), self.segments.state()
        is_whole = not state or reader.missing_as_listed(state["watermarks"]) == state["missing"]
        if not (is_whole and _includes(state, goal)):
            return goal, False
        self.warn_of(state.get("missing", ()))
        return goal, True

    def warn_of(self, gaps: Collection[str]) -> None:
        """Once in a process."""
        for gap in sorted(set(gaps) - self._said_missing):
            self._said_missing.add(gap)
            log.warning("%s", missing_note(gap))

    def is_stale(self) -> bool:
        """Whether a file that the tables went past has since been taken out, or put back."""
        state = self.segments.state()
        return (
            bool(state) and FactReader(self.store).missing(state["watermarks"]) != state["missing"]
        )

    def missing(self) -> list[str]:
        gaps: list[str] = self.segments.state().get("missing", [])
        return gaps

    def progress(self) -> Progress:
        last, state = self.segments.newest()
        epoch = state.get("built_ns"), state.get("references_revision")
        return Progress(epoch, (state.get("recordings"), epoch), (last, epoch), last_revision(last))

    def read(
        self, query: Callable[[DuckDBPyConnection], T], tables: Collection[str], reached: Watermarks
    ) -> T:
        """Raises `DamagedTables` where a rebuild has taken them back from what they `reached`."""
        return self.segments.read(query, tables, lambda state: not _is_behind(state, reached))

    def places(self, trace_ids: Collection[str]) -> dict[str, list[Place]]:
        rows = self.segments.look_up("index", "trace_id", trace_ids)
        return {row["trace_id"]: decode_places(row["places"]) for row in rows if row["places"]}


def missing_note(gap: str) -> str:
    return (
        f"fact files are missing: commits {gap}; the figures leave them out until they are "
        "restored to facts/"
    )


def _includes(state: Mapping[str, Any], goal: Watermarks) -> bool:
    return not _is_behind(state, goal) and not state.get("owed")


def _is_behind(state: Mapping[str, Any], goal: Watermarks) -> bool:
    done = state.get("watermarks", {})
    return any(done.get(writer, 0) < commit for writer, commit in goal.items())


def encode_places(places: Collection[Place]) -> str:
    return orjson.dumps(sorted(places), default=list).decode()


def decode_places(text: str) -> list[Place]:
    return [Place(*place) for place in orjson.loads(text)]


@cache
def code_version() -> str:
    package = Path(__file__).parent.parent
    paths = (path for name in _JUDGING_PACKAGES for path in (package / name).rglob("*"))
    sources = sorted(path for path in paths if path.suffix in (".py", ".sql"))
    return derive_id(version("genai-prices"), *(path.read_bytes() for path in sources))
