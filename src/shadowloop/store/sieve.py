"""Find rows by key in a Parquet file, in time that does not grow with the file."""

from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray


class Keys:
    def __init__(self, keys: Collection[str]) -> None:
        self.array = pa.array(list(keys), pa.string())
        self.hashes = _hashes(keys)


class Sieve:
    """Which row groups may hold a value of one text column. Each value takes four bytes."""

    def __init__(self, path: str, column: str) -> None:
        self._path, self._column = path, column
        file = pq.ParquetFile(path)
        self._hashes = [
            _hashes(file.read_row_group(index, [column], use_threads=False)[0].to_pylist())
            for index in range(file.num_row_groups)
        ]

    def rows(self, keys: Keys) -> Iterator[pa.Table]:
        likely = [index for index, own in enumerate(self._hashes) if _share_any(own, keys.hashes)]
        if not likely:
            return
        file = pq.ParquetFile(self._path)
        for index in likely:
            rows = file.read_row_group(index, use_threads=False)
            yield rows.filter(pc.is_in(rows[self._column], keys.array))


def _hashes(values: Collection[str | None]) -> NDArray[np.int32]:
    """Sorted. They hold only in this process."""
    return np.unique(np.fromiter(map(hash, values), np.int64, len(values)).astype(np.int32))


def _share_any(ordered: NDArray[np.int32], others: NDArray[np.int32]) -> bool:
    nearest = ordered.searchsorted(others).clip(max=len(ordered) - 1)
    return len(ordered) > 0 and bool((ordered[nearest] == others).any())
