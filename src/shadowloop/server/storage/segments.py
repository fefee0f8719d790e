"""The derived tables, as a series of segments: folders with one Parquet file for each table.

Every row carries a `revision`. Rows are replaced by writing new ones under a new revision and
listing the old revision in the `superseded` table, all in one segment.

Whoever finds a segment damaged leaves a marker file beside it, and the assembler then rebuilds the
tables from the facts.
"""

import contextlib
import itertools
import logging
import re
import shutil
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import duckdb
import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from shadowloop.records.errors import DamageError, StoreError
from shadowloop.server.storage import ranges
from shadowloop.server.storage.backend import Lock, StorageBackend, StorageEntry
from shadowloop.server.storage.checksums import (
    identity,
    verified_files,
    verify_folder,
    write_checksums,
)
from shadowloop.server.storage.local import naming_folder_in_errors, remove
from shadowloop.server.storage.state_files import decode_state, encode_state
from shadowloop.server.storage.store import DERIVED

log = logging.getLogger(__name__)

T = TypeVar("T")
Rows = Mapping[str, pa.Table | Sequence[Mapping[str, Any]]]
StateCheck = Callable[[Mapping[str, Any]], None]

_SUPERSEDED = "superseded"
_REVISIONS_PER_SEGMENT = 2**32
_STATE_FILE = "state.json"
_DAMAGE_MARKER = "damaged-"
"""The prefix of a marker's name. Each reader writes its own, since readers hold no lock."""
_FULL_SEGMENT_BYTES = 256 * 2**20
_SMALL_SEGMENT_BYTES = 2**20
_ROW_GROUP_BYTES = 8 * 2**20
"""The size before compression. A merge or a look-up holds one row group in memory."""
_SMALL_MERGE_BYTES, _MAX_SEGMENTS_IN_A_MERGE = 8 * 2**20, 256
_SQL_TYPES = {
    pa.string(): "VARCHAR",
    pa.int64(): "BIGINT",
    pa.float64(): "DOUBLE",
    pa.bool_(): "BOOLEAN",
    pa.timestamp("us", tz="UTC"): "TIMESTAMPTZ",
}
_UNREADABLE = (FileNotFoundError, DamageError, duckdb.IOException, pa.ArrowInvalid)


class DamagedTables(StoreError):
    """The tables are being rebuilt, or have been marked so that the next assembly does so."""


class Segments:
    """One set of derived tables.

    Anyone may read. Only the holder of the assembler's lock appends, compacts or sweeps.

    Args:
        backend: The store's backend.
        key: The name of this set, which depends on the code and the configuration.
        schemas: The columns of each table.
        lock: The assembler's lock. A change raises unless it is still held.
        is_unlocked: Whether another may rebuild the tables meanwhile. Each read then needs a
            `check_state`, which is given the state of the very segments that would be read, and
            raises if they will not do.
    """

    def __init__(
        self,
        backend: StorageBackend,
        key: str,
        schemas: Mapping[str, pa.Schema],
        lock: Lock | None = None,
        *,
        is_unlocked: bool = False,
    ) -> None:
        self._is_unlocked = is_unlocked
        self.folder = f"{DERIVED}/{key}"
        self._backend = backend
        self._schemas = {**schemas, _SUPERSEDED: pa.schema([("revision", pa.int64())])}
        self._lock = lock
        self._replaced_at: dict[StorageEntry, float] = {}
        self._next_number: int | None = None
        self._indexes: dict[tuple[str, str], Mapping[object, RowGroupIndex]] = {}
        self._cached_listing: list[StorageEntry] | None = None

    def live(self) -> list[ranges.Range]:
        """Return the segments that no merged one has replaced, in order."""
        return ranges.list_ranges(self._backend, self.folder)[0]

    @contextlib.contextmanager
    def cached_listing(self) -> Iterator[None]:
        """Serve all reads in the block from one listing. For the lock's holder, in one thread."""
        self._cached_listing = self._backend.listing(self.folder)
        try:
            yield
        finally:
            self._cached_listing = None

    def state(self) -> dict[str, Any]:
        """Return the state stored with the newest segment. It is empty if a rebuild is due."""
        return self.newest()[1]

    def newest(self) -> tuple[int, dict[str, Any]]:
        """Return the newest segment's number and its `state`."""

        try:
            return self._retrying(self._newest_of)
        except DamagedTables:
            return 0, {}

    def _newest_of(self, live: list[ranges.Range]) -> tuple[int, dict[str, Any]]:
        *expected_starts, following = [1, *(segment.last + 1 for segment in live)]
        if not live or [segment.first for segment in live] != expected_starts:
            return following - 1, {}
        return following - 1, _state_in(self._backend, live[-1])

    def read(
        self,
        query: Callable[[duckdb.DuckDBPyConnection], T],
        tables: Collection[str] = (),
        check_state: StateCheck | None = None,
    ) -> T:
        """Run `query` on a connection whose schema `stored` has each table's current rows.

        Each table takes time to open, so a query that is run often names its `tables`.
        """

        def attempt(live: list[ranges.Range]) -> T:
            segments = self._fetch_to_read(live, check_state)
            with self._connect(segments, tables or self._schemas) as connection:
                return query(connection)

        return self._retrying(attempt)

    def look_up(
        self,
        table: str,
        column: str,
        keys: Collection[str],
        *,
        superseded_too: bool = False,
        check_state: StateCheck | None = None,
    ) -> list[dict[str, Any]]:
        """Return the current rows whose `column` is one of `keys`, without starting DuckDB."""
        if not keys:
            return []
        wanted = KeyHashes(keys)

        def attempt(live: list[ranges.Range]) -> list[dict[str, Any]]:
            found = self._schemas[table].empty_table()
            known = self._indexes.get((table, column), {})
            indexes: dict[object, RowGroupIndex] = {}
            for segment in self._fetch_to_read(live, check_state):
                files = _files([segment], (table, _SUPERSEDED))
                # A segment can supersede only what came before it.
                for file in files[_SUPERSEDED] if found and not superseded_too else ():
                    superseded = pq.ParquetFile(file).read(use_threads=False)[0]
                    superseded = superseded.filter(pc.is_in(superseded, found["revision"]))
                    found = found.filter(pc.invert(pc.is_in(found["revision"], superseded)))
                for file in files[table]:
                    file_key = file, identity(Path(file))
                    index = indexes[file_key] = known.get(file_key) or RowGroupIndex(file, column)
                    if matching := list(index.rows(wanted)):
                        # DuckDB, when it merges segments, may write a column as NOT NULL.
                        found = pa.concat_tables([found, *matching], promote_options="default")
            self._indexes[table, column] = indexes
            rows: list[dict[str, Any]] = found.to_pylist()
            return rows

        return self._retrying(attempt)

    def revisions(self) -> Iterator[int]:
        """Return unused revisions for the next segment. Call it before looking anything up.

        `append` then fails if another segment has appeared meanwhile, such as an earlier one of
        this process that reached the bucket after it was given up.
        """
        live = self.live()
        self._next_number = live[-1].last + 1 if live else 1
        return itertools.count(self._next_number * _REVISIONS_PER_SEGMENT)

    def append(self, rows: Rows, superseded: Iterable[int], state: Mapping[str, Any]) -> None:
        """Publish a segment with `rows` and `state`, which replaces the `superseded` rows."""
        number, self._next_number = self._next_number, None
        assert number is not None, "`revisions` comes first"
        rows = {**rows, _SUPERSEDED: [{"revision": revision} for revision in superseded]}
        with self._writing(number, number) as draft:
            for name, schema in self._schemas.items():
                if rows.get(name):
                    table = _as_table(rows[name], schema)
                    file = draft / f"{name}.parquet"
                    pq.write_table(table, file, compression="zstd", store_schema=False)
            (draft / _STATE_FILE).write_bytes(encode_state(orjson.dumps(state)))

    def compact(self, *, idle: bool = False) -> bool:
        """Merge recent segments, leaving out the rows that they supersede among themselves."""
        chosen = ranges.choose_merge(
            self.live(),
            self._backend.size,
            at_least=2 if idle else 8,
            free_bytes=_SMALL_SEGMENT_BYTES if idle else 0,
            full_bytes=_FULL_SEGMENT_BYTES,
        )
        if chosen:
            self._merge(chosen)
        return bool(chosen)

    def merge_small(self) -> None:
        """Merge small segments of any age, such as those that `drop` has emptied."""
        for chosen in ranges.small_neighbours(
            self.live(),
            self._backend.size,
            max_bytes=_SMALL_MERGE_BYTES,
            max_ranges=_MAX_SEGMENTS_IN_A_MERGE,
        ):
            self._merge(chosen)

    def drop(self, revisions: Collection[int]) -> None:
        """Rewrite the segments that hold these superseded rows without them, the newest first."""
        numbers = {revision // _REVISIONS_PER_SEGMENT for revision in revisions}
        dropped = pa.array(list(revisions), pa.int64())
        for segment in reversed(self.live()):
            if not any(segment.first <= number <= segment.last for number in numbers):
                continue
            [source] = self._fetch_verified([segment])
            with self._writing(segment.first, segment.last, segment.edition + 1) as draft:
                for file in (source / _STATE_FILE, *source.glob("*.parquet")):
                    if file.suffix == ".parquet" and file.stem != _SUPERSEDED:
                        _copy_without(file, draft / file.name, dropped)
                    else:
                        shutil.copyfile(file, draft / file.name)

    def _merge(self, chosen: Sequence[ranges.Range]) -> None:
        parts = self._fetch_verified(chosen)
        earlier = duckdb.ColumnExpression("revision") < chosen[0].first * _REVISIONS_PER_SEGMENT
        with (
            self._writing(chosen[0].first, chosen[-1].last) as draft,
            self._connect(parts, self._schemas) as connection,
        ):
            # One thread keeps the rows in order all the same, and holds one row group at a time.
            connection.execute("SET threads = 1; SET preserve_insertion_order = false")
            for name, files in _files(parts, self._schemas).items():
                if files:
                    rows = connection.sql(f"FROM stored.{name}")
                    kept = rows.filter(earlier) if name == _SUPERSEDED else rows
                    kept.write_parquet(
                        str(draft / f"{name}.parquet"),
                        compression="zstd",
                        row_group_size_bytes=_ROW_GROUP_BYTES,
                    )
            (draft / _STATE_FILE).write_bytes((parts[-1] / _STATE_FILE).read_bytes())

    def sweep(self, grace_s: float) -> None:
        """Delete replaced segments. A query that outlasts the grace period is run again."""
        now = time.monotonic()
        replaced = [item.entry for item in ranges.list_ranges(self._backend, self.folder)[1]]
        self._replaced_at = {item: self._replaced_at.get(item, now) for item in replaced}
        self._delete(item for item, since in self._replaced_at.items() if now - since >= grace_s)
        self._backend.discard_drafts(self.folder)

    def clear(self) -> None:
        """Delete the segments, newest first, so that what is left is always an earlier state."""
        live, replaced = ranges.list_ranges(self._backend, self.folder)
        self._delete(segment.entry for segment in (*replaced, *reversed(live)))
        self._delete([*self._backend.listing(self.folder), StorageEntry(self.folder)])

    def _delete(self, entries: Iterable[StorageEntry]) -> None:
        for entry in entries:
            if self._lock is not None:
                self._lock.check()
            self._backend.delete([entry])

    @contextlib.contextmanager
    def _writing(self, first: int, last: int, edition: int = 0) -> Iterator[Path]:
        name = f"{self.folder}/{ranges.range_name('batch', first, last, edition)}"
        draft = self._backend.draft(name)
        try:
            with naming_folder_in_errors(draft):
                draft.mkdir()
                yield draft
                write_checksums(draft)
            self._backend.publish(name, lock=self._lock)
        except duckdb.IOException as error:
            raise OSError(str(error)) from None
        finally:
            remove(draft)  # On a full disk it would take the room that facts need.

    def _fetch(self, segments: Iterable[ranges.Range]) -> list[Path]:
        return [self._backend.fetch(segment.entry) for segment in segments]

    def _fetch_to_read(
        self, live: list[ranges.Range], check_state: StateCheck | None
    ) -> list[Path]:
        if self._is_unlocked and check_state is None:
            raise AssertionError(
                "without the assembler's lock, read the tables through `Warehouse`"
            )
        segments = self._fetch(live)
        if check_state:
            check_state(self._newest_of(live)[1])
        return segments

    def _retrying(self, attempt: Callable[[list[ranges.Range]], T]) -> T:
        """Call `attempt` with the live segments, and again if they changed or a copy was bad."""
        has_checked = False
        while True:
            entries = self._cached_listing or self._backend.listing(self.folder)
            if any(entry.last_part.startswith(_DAMAGE_MARKER) for entry in entries):
                raise self._damaged(self.folder)
            live, _ = ranges.ranges_among(entries)
            try:
                return attempt(live)
            except _UNREADABLE as error:
                self._cached_listing = None
                if set(live) <= set(self.live()):  # Otherwise a segment was swept just now.
                    if has_checked:
                        raise StoreError(f"cannot read {self._backend.place}: {error}") from None
                    self._report_damage(live)
                    has_checked = True

    def _fetch_verified(self, segments: Sequence[ranges.Range]) -> list[Path]:
        """Fetch segments to be copied. A copy would give damaged bytes a sound checksum."""
        self._report_damage(segments)
        return self._fetch(segments)

    def _report_damage(self, segments: Sequence[ranges.Range]) -> None:
        """Verify the segments. If one is damaged, leave a marker and raise `DamagedTables`."""
        for segment in segments:
            while (damage := self._damage_in(segment)) and segment in self.live():
                log.warning("%s/%s is damaged: %s", self._backend.place, segment.entry.name, damage)
                marker = f"{self.folder}/{_DAMAGE_MARKER}{uuid.uuid4().hex}.txt"
                try:
                    self._backend.write(marker, f"{damage}\n".encode())
                except FileNotFoundError:
                    continue  # The assembler swept the marker's draft.
                raise self._damaged(segment.entry.name)

    def _damage_in(self, segment: ranges.Range) -> Exception | None:
        """Return the error that verifying the segment gives, or None.

        It tries twice, since it may have met a rebuild, or a bad copy of a sound object.
        """
        for _ in range(2):
            try:
                verify_folder(self._backend.fetch(segment.entry))
            except (FileNotFoundError, DamageError) as error:
                self._backend.drop_copy(segment.entry)
                damage = error
            else:
                return None
        return damage

    def _connect(
        self, segments: Sequence[Path], tables: Collection[str]
    ) -> duckdb.DuckDBPyConnection:
        files = _files(segments, (_SUPERSEDED, *tables))
        connection = duckdb.connect(config={"autoinstall_known_extensions": False})
        script = ["CREATE SCHEMA stored; SET TimeZone = 'UTC'; SET enable_progress_bar = false"]
        for name, paths in files.items():
            if not paths:
                script.append(f"CREATE TABLE stored.{name} ({_columns(self._schemas[name])})")
                continue
            connection.read_parquet(paths, hive_partitioning=False).create_view(f"all_{name}")
            is_whole = name == _SUPERSEDED or not files[_SUPERSEDED]
            current = "" if is_whole else f"ANTI JOIN main.all_{_SUPERSEDED} USING (revision)"
            script.append(f"CREATE VIEW stored.{name} AS SELECT * FROM main.all_{name} {current}")
        connection.execute("; ".join(script))
        return connection

    def _damaged(self, name: str) -> DamagedTables:
        return DamagedTables(
            f"{self._backend.place}/{name} is damaged. The tables are rebuilt from the facts when "
            "they are next needed, so try again."
        )


def last_revision(segment_number: int) -> int:
    """Return the highest revision that this segment or an earlier one can hold."""
    return (segment_number + 1) * _REVISIONS_PER_SEGMENT - 1


def stored_keys(backend: StorageBackend) -> list[str]:
    """Return the key of each set of tables in a store."""
    names = (entry.last_part for entry in backend.listing(DERIVED))
    return [name for name in names if re.fullmatch("[0-9a-f]+", name)]


def newest_states(backend: StorageBackend) -> Iterator[dict[str, Any]]:
    """Yield the state of each set of tables that can be read. Some may be another release's."""
    for key in stored_keys(backend):
        for last in Segments(backend, key, {}).live()[-1:]:
            with contextlib.suppress(DamageError, FileNotFoundError):
                yield _state_in(backend, last)


class KeyHashes:
    """The keys of a look-up, as an Arrow array and as sorted hashes."""

    def __init__(self, keys: Collection[str]) -> None:
        self.array = pa.array(list(keys), pa.string())
        self.hashes = _hashes(keys)


class RowGroupIndex:
    """An in-memory index of the row groups that may hold each value of one text column.

    It takes four bytes for each distinct value in a row group.
    """

    def __init__(self, path: str, column: str) -> None:
        self._path, self._column = path, column
        file = pq.ParquetFile(path)
        self._hashes = [
            _hashes(file.read_row_group(index, [column], use_threads=False)[0].to_pylist())
            for index in range(file.num_row_groups)
        ]

    def rows(self, keys: KeyHashes) -> Iterator[pa.Table]:
        """Yield the rows that have one of these keys."""
        likely = [
            index for index, hashes in enumerate(self._hashes) if _intersect(hashes, keys.hashes)
        ]
        if not likely:
            return
        file = pq.ParquetFile(self._path)
        for index in likely:
            rows = file.read_row_group(index, use_threads=False)
            yield rows.filter(pc.is_in(rows[self._column], keys.array))


def _hashes(values: Collection[str | None]) -> NDArray[np.int32]:
    """Return the values' distinct hashes, sorted. They are valid only in this process."""
    return np.unique(np.fromiter(map(hash, values), np.int64, len(values)).astype(np.int32))


def _intersect(ordered: NDArray[np.int32], others: NDArray[np.int32]) -> bool:
    nearest = ordered.searchsorted(others).clip(max=len(ordered) - 1)
    return len(ordered) > 0 and bool((ordered[nearest] == others).any())


def _state_in(backend: StorageBackend, segment: ranges.Range) -> dict[str, Any]:
    state: dict[str, Any] = orjson.loads(
        decode_state(backend.read_inside(segment.entry, _STATE_FILE))
    )
    return state


def _as_table(rows: pa.Table | Sequence[Mapping[str, Any]], schema: pa.Schema) -> pa.Table:
    return rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows, schema)


def _columns(schema: pa.Schema | pa.StructType) -> str:
    """Return the columns in SQL. Declaring an empty table is seven times as fast as Arrow."""
    return ", ".join(f'"{column.name}" {_sql_type(column.type)}' for column in schema)


def _sql_type(kind: pa.DataType) -> str:
    if pa.types.is_list(kind):
        return f"{_sql_type(kind.value_type)}[]"
    return f"STRUCT({_columns(kind)})" if pa.types.is_struct(kind) else _SQL_TYPES[kind]


def _files(segments: Sequence[Path], tables: Iterable[str]) -> dict[str, list[str]]:
    """Return each table's verified files. A segment has none for a table without rows."""
    names = {table: f"{table}.parquet" for table in tables}
    verified = [verified_files(segment, names.values()) for segment in segments]
    return {
        table: [paths[name] for paths in verified if name in paths] for table, name in names.items()
    }


def _copy_without(source: Path, target: Path, revisions: pa.Array) -> None:
    file = pq.ParquetFile(source)
    schema = file.schema_arrow
    with (
        pa.OSFile(str(target), "wb") as sink,
        pq.ParquetWriter(sink, schema, compression="zstd", store_schema=False) as writer,
    ):
        for batch in file.iter_batches(use_threads=False):
            if kept := batch.filter(pc.invert(pc.is_in(batch["revision"], revisions))):
                writer.write_batch(kept)
