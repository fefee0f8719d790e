"""The handle on a store's derived tables, for one version of the code and one configuration."""

import copy
from collections.abc import Callable, Collection, Mapping
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, NewType, TypeVar

import orjson
from duckdb import DuckDBPyConnection

from shadowloop.records.base import derive_id
from shadowloop.server.config.root import Config
from shadowloop.server.pipeline.tables import SCHEMAS
from shadowloop.server.storage.backend import Lock
from shadowloop.server.storage.fact_reader import FactLocation, FactReader, Watermarks
from shadowloop.server.storage.segments import DamagedTables, Segments, last_revision
from shadowloop.server.storage.state_files import ErasedFile, check_losses
from shadowloop.server.storage.store import Store

T = TypeVar("T")

Reached = NewType("Reached", Watermarks)
"""How far the tables are known to have come. Only `server/pipeline/assembler.py` makes one."""

# The code in these packages and modules decides what the derived tables hold.
_TABLE_PACKAGES = (
    *("records", "formats", "rules", "sandbox"),
    *(f"server/{name}" for name in ("config", "facts", "storage", "checks", "comparison")),
    *("server/ingest", "server/normalize", "server/pipeline"),
    "sdk/tracing/snapshots.py",
)
_TRIPLE_QUOTE = b'"' * 3


class AssemblyProgress(NamedTuple):
    """Values that change as the tables do, for use as cache keys. Only `revision` has an order."""

    epoch: object
    """Changes when revisions start again, or when old rows may have become pending work."""
    recordings: object
    """Changes when there may be new runs, but not with a shadow's own outcomes."""
    rows: object
    """Changes whenever any row may have changed."""
    revision: int
    """The rows that are still to come in this epoch have higher revisions."""


class Warehouse:
    """A store, a configuration, and the tables that are derived from the two.

    A changed rule or setting gives another `key`, and so a rebuild from the facts.
    """

    def __init__(self, store: Store, config: Config, cluster: str | None = None) -> None:
        self.store = store
        self.config = config
        self.cluster = cluster  # the address of the Dask scheduler that assembles them, if any
        self.key = derive_id(code_version(), config.judgement)
        self.segments = Segments(store.backend, self.key, SCHEMAS, is_unlocked=True)
        self.erased = ErasedFile(store.backend)
        self.last_reached: Reached | None = None
        """How far this process last saw the tables. None until it has caught up once."""

    def with_lock(self, lock: Lock) -> "Warehouse":
        """Return a handle that can change the tables, for as long as this lock is held."""
        locked = copy.copy(self)
        locked.segments = Segments(self.store.backend, self.key, SCHEMAS, lock)
        return locked

    def watermarks(self) -> Watermarks:
        """Return the last commit of each writer that the tables include."""
        done: Watermarks = self.segments.state().get("watermarks", {})
        return done

    def includes(self, goal: Watermarks) -> bool:
        """Return whether the tables include all these commits."""
        return _includes(self.segments.state(), goal)

    def goal(self) -> tuple[Watermarks, list[str] | None]:
        """Return the store's watermarks, and its gaps, or None if the tables may be out of date.

        Every query asks this, so it lists the facts once and the tables once.
        """
        reader = FactReader(self.store)
        goal, state = reader.watermarks(), self.segments.state()
        is_whole = not state or reader.missing_as_listed(state["watermarks"]) == state["missing"]
        return goal, state.get("missing", []) if is_whole and _includes(state, goal) else None

    def is_stale(self) -> bool:
        """Return whether an assembled file of facts has since been taken out, or put back."""
        state = self.segments.state()
        return (
            bool(state) and FactReader(self.store).missing(state["watermarks"]) != state["missing"]
        )

    def missing(self) -> list[str]:
        """Describe the commits that were missing when the tables were assembled."""
        gaps: list[str] = self.segments.state().get("missing", [])
        return gaps

    def progress(self) -> AssemblyProgress:
        last, state = self.segments.newest()
        epoch = state.get("built_ns"), state.get("references_revision")
        return AssemblyProgress(
            epoch, (state.get("recordings"), epoch), (last, epoch), last_revision(last)
        )

    def read(
        self, query: Callable[[DuckDBPyConnection], T], tables: Collection[str], reached: Reached
    ) -> T:
        """Return the result of `query` on tables that have all that they `reached`.

        Raises `DamagedTables` where a rebuild has taken them back, and `StoreError` where fact
        files are missing.
        """
        return self.segments.read(query, tables, partial(self._check_state, reached))

    def look_up(
        self, table: str, column: str, keys: Collection[str], reached: Reached
    ) -> list[dict[str, Any]]:
        """Return the rows whose `column` is one of `keys`. It raises as `read` does."""
        check_state = partial(self._check_state, reached)
        return self.segments.look_up(table, column, keys, check_state=check_state)

    def state(self, reached: Reached) -> dict[str, Any]:
        """Return what the assembler left with the newest segment. It raises as `read` does."""
        state = self.segments.state()
        self._check_state(reached, state)
        return state

    def _check_state(self, reached: Reached, state: Mapping[str, Any]) -> None:
        if not _includes(state, reached):
            raise DamagedTables(f"the tables of {self.store.place} are being rebuilt, so try again")
        check_losses(self.store.backend, state.get("missing", ()))


def missing_facts_warning(gap: str) -> str:
    """Return the sentence that tells a reader about an accepted loss."""
    return (
        f"fact files are missing: commits {gap}; their loss was accepted, and the figures leave "
        "them out until they are restored to facts/"
    )


def _includes(state: Mapping[str, Any], goal: Watermarks) -> bool:
    done = state.get("watermarks", {})
    is_behind = any(done.get(writer, 0) < commit for writer, commit in goal.items())
    return not is_behind and not state.get("owed")


def encode_locations(locations: Collection[FactLocation]) -> str:
    """Return the commits of a trace as text, for the index's column `places`."""
    return orjson.dumps(sorted(locations), default=list).decode()


def decode_locations(text: str) -> list[FactLocation]:
    """Return the commits that `encode_locations` wrote."""
    return [FactLocation(*location) for location in orjson.loads(text)]


@cache
def code_version() -> str:
    """Return a digest of the code and the prices that the derived tables are made with.

    Docstrings are left out, so that editing one rebuilds nothing.
    """
    sources = (without_docstrings(path.read_bytes()) for path in table_sources())
    return derive_id(version("genai-prices"), *sources)


def table_sources() -> list[Path]:
    """Return the source files that decide what the derived tables hold."""
    root = Path(__file__).parents[2]
    sources: list[Path] = []
    for name in _TABLE_PACKAGES:
        paths = root.glob(name if name.endswith(".py") else f"{name}/**/*")
        found = [path for path in paths if path.suffix in (".py", ".sql")]
        if not found:  # A moved package must not leave stale tables in use.
            raise RuntimeError(f"the package {name} is missing from {root}")
        sources += sorted(found)
    return sources


def without_docstrings(source: bytes) -> bytes:
    """Return source code without the triple-quoted strings that are statements of their own.

    Every command calls this at start-up, and a parser would take too long. A test checks the
    result against the parser's, for each of the `table_sources`.
    """
    parts = source.split(_TRIPLE_QUOTE)
    if len(parts) % 2 == 0:
        return source
    kept = parts[:1]
    for text, after in zip(parts[1::2], parts[2::2], strict=True):
        starts_line = not kept[-1].rpartition(b"\n")[2].strip()
        is_in_brackets = after.lstrip().startswith((b")", b"]", b"}"))
        if starts_line and after.startswith(b"\n") and not is_in_brackets:
            kept[-1] = kept[-1].rstrip()
            kept.append(b"\n" + after.lstrip(b"\n"))
        else:
            kept += _TRIPLE_QUOTE, text, _TRIPLE_QUOTE + after
    return b"".join(kept)
