"""A store of millions of spans, made in minutes: real rows, and copies of them.

The transcripts go through the SDK and the assembler, and one in ten is shadowed by a candidate and
the control. The derived rows are then copied under new ids, texts and durations, spread over a
week, and compacted. A few small segments follow, as in a store that is in use. The facts are not
copied: a page reads only those of the runs that it shows.
"""

import random
from collections.abc import Sequence
from pathlib import Path

import duckdb
import pyarrow as pa

from benchmarks.workload import Transcript, record, requests
from shadowloop.server.ingest.otlp import read_protobuf
from shadowloop.server.pipeline.assembler import Assembler, catch_up
from shadowloop.server.pipeline.tables import SCHEMAS
from shadowloop.server.storage.fact_reader import FactReader
from tests.support.traffic import add_shadows, metered
from tests.support.workspace import Workspace, unchecked

CANDIDATE, SHADOWED = "candidate", 0.1
SETTINGS = """
[agents."*"]
read_tools = ["get_*", "find_*", "list_*", "search_*", "calculate", "think"]
handoff_tools = ["transfer_*"]
error_pattern = "^Error"
"""
_WEEK_US = 7 * 86_400 * 10**6
_COPIES_AT_ONCE = 100
_LATE_RUNS = 3
_IDS = (
    *("run_id", "trace_id", "parent_run_id", "mirrored_run_id", "reference_run_id"),
    *("candidate_run_id", "case_id", "conversation_id", "conversation_key", "case_key"),
    *("root_run_id", "trial_id", "context_key"),
)
_CHANGES = {
    **dict.fromkeys(_IDS, "left(md5({0} || copy), length({0}))"),
    **dict.fromkeys(
        ("candidate_run_ids", "further_run_ids", "control_run_ids"),
        "[left(md5(id || copy), length(id)) FOR id IN {0}]",
    ),
    **dict.fromkeys(("started_at", "ended_at", "received_at"), "{0} - to_microseconds(age_us)"),
    **dict.fromkeys(("began_at", "active_at"), "{0} - to_microseconds(age_us)"),
    **dict.fromkeys(("order_ns", "began_ns", "active_ns"), "{0} - 1000 * age_us"),
    **dict.fromkeys(("duration_s", "model_s"), "{0} * (0.5 + hash(copy, {0}) % 1000000 / 1e6)"),
    **dict.fromkeys(("arguments", "missed", "extra"), "replace({0}, '\"}}', copy || '\"}}')"),
    **dict.fromkeys(("reply", "mark"), "{0} || copy"),
    "revision": "$first + copy * $stride + rank",
}


def build(folder: Path, transcripts: Sequence[Transcript], spans: int) -> Workspace:
    workspace = Workspace(folder)
    workspace.configure(SETTINGS)
    chance = random.Random(0)
    recorded = list(record(metered(transcript, 0, chance) for transcript in transcripts))
    late, early = recorded[:_LATE_RUNS], recorded[_LATE_RUNS:]
    for body in requests(span for run in early for span in run)[0]:
        workspace.commit(read_protobuf(body).facts())
    runs = workspace.dicts("FROM runs ORDER BY conversation_id")
    differing = {CANDIDATE: 0.1, runs[0]["version"]: 0.05}
    add_shadows(workspace, chance.sample(runs, round(SHADOWED * len(runs))), differing)
    _multiply(workspace, round(spans / sum(map(len, early))) - 1)

    with Assembler(workspace.warehouse) as assembler:  # and no tidying, so these stay apart
        for run in late:
            for half in (run[::2], run[1::2]):
                workspace.commit(read_protobuf(requests(half, len(half))[0][0]).facts())
                assembler.assemble(FactReader(workspace.store).watermarks())
    return workspace


def count_spans(workspace: Workspace) -> int:
    """The SDK sends a span for a run, two for a step and one for a tool call. Shadows send none."""
    return int(
        workspace.value("SELECT sum(1 + 2 * steps + tool_calls) FROM runs WHERE source = 'live'")
    )


def _multiply(workspace: Workspace, copies: int) -> None:
    catch_up(workspace.warehouse)
    segments = unchecked(workspace.warehouse)
    originals = segments.read(
        lambda tables: {
            name: tables.sql(f"FROM stored.{name}").to_arrow_table()
            for name in SCHEMAS
            if name != "agents"
        }
    )
    originals = {name: table for name, table in originals.items() if len(table)}
    for first in range(0, copies, _COPIES_AT_ONCE):
        numbers = range(first, min(first + _COPIES_AT_ONCE, copies))
        copied = _copied(originals, numbers, copies, next(segments.revisions()))
        segments.append(copied, [], segments.state())
    while segments.compact(idle=True):
        segments.sweep(grace_s=0)


def _copied(
    originals: dict[str, pa.Table], numbers: range, copies: int, first_revision: int
) -> dict[str, pa.Table]:
    """The oldest first. Rows that shared a revision still do."""
    revisions = pa.concat_arrays(
        [original["revision"].combine_chunks() for original in originals.values()]
    )
    known = revisions.unique().sort()
    ages_us = [_WEEK_US * (copies - number) // copies for number in numbers]
    copied = {}
    with duckdb.connect() as connection:
        connection.register("ranks", pa.table({"revision": known, "rank": range(len(known))}))
        connection.register("copies", pa.table({"copy": numbers, "age_us": ages_us}))
        for name, table in originals.items():
            changes = _CHANGES | ({"result": "{0} || copy"} if name == "tool_calls" else {})
            columns = (changes.get(column, "{0}").format(column) for column in table.column_names)
            connection.register("originals", table.append_column("line", [range(len(table))]))
            rows = connection.sql(
                f"SELECT {', '.join(columns)} FROM originals JOIN ranks USING (revision), copies "
                "ORDER BY copy, line",
                params={"first": first_revision, "stride": len(known)},
            )
            named = rows.to_arrow_table().rename_columns(table.column_names)
            copied[name] = named.cast(SCHEMAS[name])
    return copied
