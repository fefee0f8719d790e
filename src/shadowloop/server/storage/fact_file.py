"""The format of one file of facts. `docs/internals/storage.md` describes it for other readers."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shadowloop.records.errors import DamageError, StoreError
from shadowloop.server.facts.fact import Fact
from shadowloop.server.storage.backend import StorageBackend
from shadowloop.server.storage.checksums import (
    BLANK_CHECKSUM,
    embed_checksum,
    verify_embedded_checksum,
)
from shadowloop.server.storage.local import naming_folder_in_errors
from shadowloop.server.storage.ranges import Range

FORMAT_VERSION = 2
# A file has the lowest format that holds its facts, so that earlier releases read all they can.
_FORMAT_OF_KIND = {"feedback": 2}
_FORMAT_KEY = b"shadowloop.format"

# A row group is what a reader holds in memory, and what shares one copy of each piece. It ends
# between groups once past the first size, and anywhere once past the second.
_ROW_GROUP_BYTES = 3 * 2**20
_MAX_ROW_GROUP_BYTES = 32 * 2**20
_BYTES_PER_REFERENCE = 8
_BYTES_PER_FACT = 500  # its Python objects

_SCHEMA = pa.schema(
    [
        ("kind", pa.string()),
        ("trace_id", pa.string()),
        ("group", pa.string()),
        ("time_ns", pa.int64()),
        ("received_ns", pa.int64()),
        ("commit", pa.int64()),
        ("envelope", pa.dictionary(pa.int32(), pa.binary())),
        ("pieces", pa.list_(pa.dictionary(pa.int32(), pa.binary()))),
    ],
)
_PLAIN_COLUMNS = _SCHEMA.names[:6]
_DICTIONARY_COLUMNS = ["envelope", "pieces.list.element"]


def file_order(fact: Fact) -> tuple[str, int]:
    """Return the sort key that puts a conversation's facts side by side in a file."""
    return fact.group, fact.time_ns


def write_facts(path: Path, facts: Iterable[Fact], stamp: tuple[int, int] | None = None) -> int:
    """Write the facts in the order given, and return their number.

    `stamp` is the time received and the commit, for facts that are stored for the first time.
    """
    written, kinds = 0, set[str]()
    with (
        naming_folder_in_errors(path),
        # The writer leaves its own file open on a full disk, which would keep the room taken.
        pa.OSFile(str(path), "wb") as file,
        pq.ParquetWriter(
            file,
            _SCHEMA,
            compression="zstd",
            compression_level=3,
            use_dictionary=[
                "kind",
                "trace_id",
                "group",
                "received_ns",
                "commit",
                *_DICTIONARY_COLUMNS,
            ],
            dictionary_pagesize_limit=2**30,
            write_statistics=["commit"],
            write_page_checksum=True,
            store_schema=False,
        ) as writer,
    ):
        for row_group in _row_groups(facts):
            writer.write_table(row_group.table(stamp))
            written += len(row_group.facts)
            kinds.update(fact.kind for fact in row_group.facts)
        version = max((_FORMAT_OF_KIND.get(kind, 1) for kind in kinds), default=1)
        writer.add_key_value_metadata({_FORMAT_KEY: b"%d" % version} | BLANK_CHECKSUM)
    embed_checksum(path)
    return written


class FactFile:
    """An open file of facts, which stays readable when a compaction deletes it.

    Opening or reading a damaged file raises `DamageError`.
    """

    def __init__(self, backend: StorageBackend, commit_range: Range) -> None:
        self._path = f"{backend.place}/{commit_range.entry.name}"
        self._writer = commit_range.writer
        path = backend.fetch(commit_range.entry)
        self._drop_copy = partial(backend.drop_copy, commit_range.entry)
        with self._reporting_damage():
            has_checksum = verify_embedded_checksum(path)
            self._file = pq.ParquetFile(
                path, read_dictionary=_DICTIONARY_COLUMNS, page_checksum_verification=True
            )
            version = (self._file.metadata.metadata or {}).get(_FORMAT_KEY, b"")
            is_later = version.isdigit() and int(version) > FORMAT_VERSION
            if not (has_checksum or is_later):
                raise DamageError("it has no checksum")
        if is_later:
            raise StoreError(
                f"{self._path} has format {int(version)}, and this release reads format "
                f"{FORMAT_VERSION}; upgrade shadowloop"
            )

    @property
    def read_memory_bytes(self) -> int:
        """An estimate of the memory that reading the file takes."""
        groups = map(self._file.metadata.row_group, range(self._file.num_row_groups))
        sizes = (group.total_byte_size + _BYTES_PER_FACT * group.num_rows for group in groups)
        return max(sizes, default=0)

    def all(self) -> Iterator[Fact]:
        return self._read("commit", None)

    def between(self, first_commit: int, last_commit: int) -> Iterator[Fact]:
        """Yield the facts of these two commits and of those between them."""

        def wanted(commits: pa.Array) -> pa.Array:
            return pc.and_(
                pc.greater_equal(commits, first_commit), pc.less_equal(commits, last_commit)
            )

        return self._read("commit", wanted)

    def of_traces(self, trace_ids: Iterable[str]) -> Iterator[Fact]:
        wanted = pa.array(list(trace_ids), pa.string())
        return self._read("trace_id", lambda ids: pc.is_in(ids, wanted))

    def transcripts(self) -> Iterator[tuple[str, bytes]]:
        """Yield the trace id and the envelope of each transcript, without reading its body."""
        with self._reporting_damage():
            for index in range(self._file.num_row_groups):
                table = self._file.read_row_group(index, ["kind", "trace_id", "envelope"])
                for batch in table.filter(pc.field("kind") == "transcript").to_batches():
                    envelopes = _shared_values(batch["envelope"])
                    yield from zip(batch["trace_id"].to_pylist(), envelopes, strict=True)

    def traces_by_commit(self) -> Iterator[tuple[str, int]]:
        """Yield the trace id and the commit of each fact, without reading its body."""
        with self._reporting_damage():
            table = self._file.read(["trace_id", "commit"], use_threads=False)
        return zip(table["trace_id"].to_pylist(), table["commit"].to_pylist(), strict=True)

    def _read(self, column: str, wanted: Callable[[pa.Array], pa.Array] | None) -> Iterator[Fact]:
        with self._reporting_damage():
            for index in range(self._file.num_row_groups):
                mask = None
                if wanted is not None:
                    mask = wanted(self._file.read_row_group(index, [column], use_threads=False)[0])
                    if not pc.any(mask).as_py():
                        continue
                yield from self._row_group(index, mask)

    def _row_group(self, index: int, mask: pa.Array | None) -> list[Fact]:
        """Return the facts as a list, so that Arrow's copy is freed before any is used."""
        table = self._file.read_row_group(index, use_threads=False)
        batches = (table if mask is None else table.filter(mask)).to_batches()
        return [fact for batch in batches for fact in self._facts(batch)]

    def _facts(self, batch: pa.RecordBatch) -> Iterator[Fact]:
        kinds, traces, groups, times, received, commits = (
            batch[name].to_pylist() for name in _PLAIN_COLUMNS
        )
        pieces = _shared_values(batch["pieces"].values)
        offsets = batch["pieces"].offsets.to_pylist()
        bodies = (pieces[start:end] for start, end in itertools.pairwise(offsets))
        envelopes = _shared_values(batch["envelope"])
        writers = itertools.repeat(self._writer)
        return map(
            Fact, kinds, traces, groups, times, bodies, envelopes, received, writers, commits
        )

    @contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, PermissionError):
            raise
        except (pa.ArrowInvalid, OSError, DamageError) as error:
            self._drop_copy()  # Perhaps only this machine's copy is damaged.
            raise DamageError(
                f"{self._path} is damaged ({error}). Restore it from a backup, or move it out of "
                "the store and run `shadowloop assemble --accept-loss` to go on without its facts."
            ) from None


class _RowGroup:
    """Collects the facts of one row group, and stores each distinct piece once."""

    def __init__(self) -> None:
        self.facts: list[Fact] = []
        self.size = 0
        self._numbers: dict[bytes, int] = {}
        self._references: list[int] = []
        self._offsets = [0]
        self._envelopes: dict[bytes, int] = {}

    def add(self, fact: Fact) -> None:
        numbers = self._numbers
        for piece in fact.pieces:
            number = numbers.get(piece)
            if number is None:
                number = numbers[piece] = len(numbers)
                self.size += len(piece)
            self._references.append(number)
        self.size += _BYTES_PER_FACT + _BYTES_PER_REFERENCE * len(fact.pieces)
        self._offsets.append(len(self._references))
        if fact.envelope not in self._envelopes:
            self._envelopes[fact.envelope] = len(self._envelopes)
            self.size += len(fact.envelope)
        self.facts.append(fact)

    def table(self, stamp: tuple[int, int] | None) -> pa.Table:
        columns = dict(zip(Fact._fields, zip(*self.facts, strict=True), strict=True))
        if stamp is not None:
            columns["received_ns"], columns["commit"] = (
                (value,) * len(self.facts) for value in stamp
            )
        pieces = pa.DictionaryArray.from_arrays(
            pa.array(self._references, pa.int32()), pa.array(list(self._numbers), pa.binary())
        )
        envelopes = pa.DictionaryArray.from_arrays(
            pa.array(map(self._envelopes.get, columns["envelope"]), pa.int32()),
            pa.array(list(self._envelopes), pa.binary()),
        )
        arrays = [
            *(pa.array(columns[name], _SCHEMA.field(name).type) for name in _PLAIN_COLUMNS),
            envelopes,
            pa.ListArray.from_arrays(pa.array(self._offsets, pa.int32()), pieces),
        ]
        return pa.Table.from_arrays(arrays, schema=_SCHEMA)


def _row_groups(facts: Iterable[Fact]) -> Iterator[_RowGroup]:
    row_group = _RowGroup()
    for fact in facts:
        if row_group.size > _MAX_ROW_GROUP_BYTES or (
            row_group.size > _ROW_GROUP_BYTES and fact.group != row_group.facts[-1].group
        ):
            yield row_group
            row_group = _RowGroup()
        row_group.add(fact)
    if row_group.facts:
        yield row_group


def _shared_values(column: pa.DictionaryArray) -> list[bytes]:
    """Return the column's values, with one Python object for each distinct value."""
    values = column.dictionary.to_pylist()
    return list(map(values.__getitem__, column.indices.to_numpy().tolist()))
