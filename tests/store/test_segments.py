import pyarrow as pa

from shadowloop.store.disk import DiskShelf
from shadowloop.store.segments import Segments


def test_a_table_that_only_one_of_the_merged_segments_held_can_be_looked_up(tmp_path):
    schema = pa.schema({"revision": pa.int64(), "key": pa.string()})
    segments = Segments(DiskShelf(tmp_path), "abc", {"rare": schema, "usual": schema})
    for table in ("rare", "usual"):
        segments.append({table: [{"revision": next(segments.revisions()), "key": "k"}]}, [], {})

    assert segments.compact(idle=True)

    assert [row["key"] for row in segments.look_up("rare", "key", ["k"])] == ["k"]
