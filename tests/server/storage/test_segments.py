import tempfile

import pyarrow as pa
import pyarrow.parquet as pq
from hypothesis import given, settings
from hypothesis import strategies as st

from shadowloop.server.storage.local import LocalBackend
from shadowloop.server.storage.segments import KeyHashes, RowGroupIndex, Segments
from tests.support.examples import example_count


def test_a_table_that_only_one_of_the_merged_segments_held_can_be_looked_up(tmp_path):
    schema = pa.schema({"revision": pa.int64(), "key": pa.string()})
    segments = Segments(LocalBackend(tmp_path), "abc", {"rare": schema, "usual": schema})
    for table in ("rare", "usual"):
        segments.append({table: [{"revision": next(segments.revisions()), "key": "k"}]}, [], {})

    assert segments.compact(idle=True)

    assert [row["key"] for row in segments.look_up("rare", "key", ["k"])] == ["k"]


@settings(max_examples=example_count(40))
@given(
    st.lists(st.none() | st.sampled_from("abcdefgh"), max_size=12),
    st.sets(st.sampled_from("abcxyz"), min_size=1),
)
def test_a_sieve_finds_the_rows_that_a_scan_does(values, wanted):
    table = pa.table({"key": pa.array(values, pa.string()), "place": pa.array(range(len(values)))})
    with tempfile.NamedTemporaryFile() as file:
        pq.write_table(table, file.name, row_group_size=3)
        found = [
            row
            for part in RowGroupIndex(file.name, "key").rows(KeyHashes(wanted))
            for row in part["place"]
        ]

    assert [scalar.as_py() for scalar in found] == [
        n for n, key in enumerate(values) if key in wanted
    ]


def test_a_look_up_sees_a_rebuilt_segment_of_the_same_name(tmp_path):
    schema = pa.schema({"revision": pa.int64(), "key": pa.string()})
    reader, writer = (Segments(LocalBackend(tmp_path), "abc", {"table": schema}) for _ in range(2))
    for key in ("first", "second"):
        writer.clear()
        writer.append({"table": [{"revision": next(writer.revisions()), "key": key}]}, [], {})

        assert [row["key"] for row in reader.look_up("table", "key", [key])] == [key]
