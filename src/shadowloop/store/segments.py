"""The derived tables, as a series of segments: folders with one Parquet file for each table.

Every row carries a `revision`. Rows are replaced by writing new ones under a new revision and
listing the old revision in the `superseded` table, all in one segment.
"""

import contextlib
import itertools
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import duckdb
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shadowloop.records.errors import StoreError
from shadowloop.store import ranges
from shadowloop.store.durable import draft_of, publish

T = TypeVar("T")
Rows = Mapping[str, Sequence[Mapping[str, Any]]]

_SUPERSEDED = "superseded"
_REVISIONS_PER_SEGMENT = 2**32
_STATE_FILE = "state.json"
_FULL_SEGMENT_BYTES = 256 * 2**20
_SMALL_SEGMENT_BYTES = 2**20
_SQL_TYPES = {
    pa.string(): "VARCHAR",
    pa.list_(pa.string()): "VARCHAR[]",
    pa.int64(): "BIGINT",
    pa.float64(): "DOUBLE",
    pa.bool_(): "BOOLEAN",
    pa.timestamp("us", tz="UTC"): "TIMESTAMPTZ",
}
_UNREADABLE = (FileNotFoundError, duckdb.IOException, pa.ArrowInvalid, orjson.JSONDecodeError)


class Segments:
    """Anyone may read. Only the holder of the assembler's lock appends, compacts or sweeps."""

    def __init__(self, folder: Path, schemas: Mapping[str, pa.Schema]) -> None:
        self.folder = folder
        self._schemas = {**schemas, _SUPERSEDED: pa.schema([("revision", pa.int64())])}
        self._replaced_at: dict[Path, float] = {}

    def live(self) -> list[ranges.Range]:
        return ranges.list_ranges(self.folder)[0] if self.folder.is_dir() else []

    def state(self) -> dict[str, Any]:
        """What the writer of the newest segment left with it."""
        return self._retrying(
            lambda live: orjson.loads((live[-1].path / _STATE_FILE).read_bytes()) if live else {}
        )

    def read(
        self, query: Callable[[duckdb.DuckDBPyConnection], T], tables: Collection[str] = ()
    ) -> T:
        """Run `query` on a connection whose schema `stored` has each table's current rows.

        Each table takes time to open, so a query that is run often names its `tables`.
        """

        def attempt(live: list[ranges.Range]) -> T:
            with self._connect(live, tables or self._schemas) as connection:
                return query(connection)

        return self._retrying(attempt)

    def look_up(self, table: str, column: str, keys: Collection[str]) -> list[dict[str, Any]]:
        """The current rows whose `column` is one of `keys`, without the cost of starting DuckDB."""
        if not keys:
            return []
        wanted = pa.array(list(keys), pa.string())

        def attempt(live: list[ranges.Range]) -> list[dict[str, Any]]:
            found = self._schemas[table].empty_table()
            for segment in live:
                # A segment can supersede only what came before it.
                for file in _files([segment], _SUPERSEDED) if found else ():
                    gone = pq.ParquetFile(file).read(use_threads=False)[0]
                    gone = gone.filter(pc.is_in(gone, found["revision"]))
                    found = found.filter(pc.invert(pc.is_in(found["revision"], gone)))
                for file in _files([segment], table):
                    # DuckDB, when it merges segments, may write a column as NOT NULL.
                    parts = [found, *_matching(file, column, wanted)]
                    found = pa.concat_tables(parts, promote_options="default")
            _check_present(live)
            rows: list[dict[str, Any]] = found.to_pylist()
            return rows

        return self._retrying(attempt)

    def revisions(self) -> Iterator[int]:
        """Unused revisions for the rows of the next segment."""
        return itertools.count(self._next_number() * _REVISIONS_PER_SEGMENT)

    def append(self, rows: Rows, superseded: Iterable[int], state: Mapping[str, Any]) -> None:
        number = self._next_number()
        rows = {**rows, _SUPERSEDED: [{"revision": revision} for revision in superseded]}
        path = self._begin(number, number)
        for name, schema in self._schemas.items():
            if rows.get(name):
                table = pa.Table.from_pylist(rows[name], schema)
                file = draft_of(path) / f"{name}.parquet"
                pq.write_table(table, file, compression="zstd", store_schema=False)
        (draft_of(path) / _STATE_FILE).write_bytes(orjson.dumps(state))
        publish(path)

    def compact(self, *, idle: bool = False) -> bool:
        """Merge recent segments, leaving out the rows that they supersede among themselves."""
        live = self.live()
        chosen = ranges.choose_merge(
            live,
            at_least=2 if idle else 8,
            free_bytes=_SMALL_SEGMENT_BYTES if idle else 0,
            full_bytes=_FULL_SEGMENT_BYTES,
        )
        if not chosen:
            return False
        path = self._begin(chosen[0].first, chosen[-1].last)
        earlier = duckdb.ColumnExpression("revision") < chosen[0].first * _REVISIONS_PER_SEGMENT
        with self._connect(chosen, self._schemas) as connection:
            for name in self._schemas:
                if _files(chosen, name):
                    rows = connection.sql(f"FROM stored.{name}")
                    kept = rows.filter(earlier) if name == _SUPERSEDED else rows
                    kept.write_parquet(str(draft_of(path) / f"{name}.parquet"), compression="zstd")
        (draft_of(path) / _STATE_FILE).write_bytes((chosen[-1].path / _STATE_FILE).read_bytes())
        publish(path)
        return True

    def sweep(self, grace_s: float) -> None:
        """Delete replaced segments. A query that outlasts the grace period is run again."""
        if not self.folder.is_dir():
            return
        now = time.monotonic()
        replaced = ranges.list_ranges(self.folder)[1]
        self._replaced_at = {each.path: self._replaced_at.get(each.path, now) for each in replaced}
        ranges.delete(path for path, since in self._replaced_at.items() if now - since >= grace_s)
        ranges.delete(self.folder.glob(".*.draft"))

    def clear(self) -> None:
        ranges.delete([self.folder])

    def _next_number(self) -> int:
        live = self.live()
        return live[-1].last + 1 if live else 1

    def _begin(self, first: int, last: int) -> Path:
        path = self.folder / ranges.range_name("batch", first, last)
        ranges.delete([draft_of(path)])
        draft_of(path).mkdir(parents=True)
        return path

    def _retrying(self, attempt: Callable[[list[ranges.Range]], T]) -> T:
        while True:
            live = self.live()
            try:
                return attempt(live)
            except _UNREADABLE as error:
                if set(live) <= set(self.live()):
                    raise self._damaged(error) from None

    def _connect(
        self, segments: Sequence[ranges.Range], tables: Collection[str]
    ) -> duckdb.DuckDBPyConnection:
        files = {name: _files(segments, name) for name in dict.fromkeys((_SUPERSEDED, *tables))}
        _check_present(segments)
        connection = duckdb.connect(config={"autoinstall_known_extensions": False})
        script = ["CREATE SCHEMA stored; SET TimeZone = 'UTC'; SET enable_progress_bar = false"]
        for name, paths in files.items():
            if not paths:
                script.append(f"CREATE TABLE stored.{name} ({_columns(self._schemas[name])})")
                continue
            try:
                connection.read_parquet(paths, hive_partitioning=False).create_view(f"all_{name}")
            except duckdb.InvalidInputException as error:
                raise self._damaged(error) from None
            is_whole = name == _SUPERSEDED or not files[_SUPERSEDED]
            current = "" if is_whole else f"ANTI JOIN main.all_{_SUPERSEDED} USING (revision)"
            script.append(f"CREATE VIEW stored.{name} AS SELECT * FROM main.all_{name} {current}")
        connection.execute("; ".join(script))
        return connection

    def _damaged(self, error: Exception) -> StoreError:
        return StoreError(
            f"the derived tables are damaged ({error}). Delete {self.folder}: "
            "it is rebuilt from the facts."
        )


def newest_states(derived: Path) -> Iterator[dict[str, Any]]:
    """The state of each set of tables in a store, as far as it can be read."""
    for folder in derived.glob("[0-9a-f]*"):
        with contextlib.suppress(StoreError, FileNotFoundError):
            if state := Segments(folder, {}).state():
                yield state


def _columns(schema: pa.Schema) -> str:
    """An empty table is declared, which takes a seventh of the time that one from Arrow does."""
    return ", ".join(f'"{column.name}" {_SQL_TYPES[column.type]}' for column in schema)


def _files(segments: Sequence[ranges.Range], table: str) -> list[str]:
    paths = (each.path / f"{table}.parquet" for each in segments)
    return [str(path) for path in paths if path.exists()]


def _check_present(segments: Sequence[ranges.Range]) -> None:
    """An empty table has no file, so a swept segment would otherwise pass for an empty one."""
    for each in segments:
        (each.path / _STATE_FILE).stat()


def _matching(path: str, column: str, wanted: pa.Array) -> Iterator[pa.Table]:
    file = pq.ParquetFile(path)
    for index in range(file.num_row_groups):
        mask = pc.is_in(file.read_row_group(index, [column], use_threads=False)[0], wanted)
        if pc.any(mask).as_py():
            yield file.read_row_group(index, use_threads=False).filter(mask)
