"""Conversations that carry a marker wherever they can, and ways to look for what is left."""

import io
import tarfile
import time
from unittest import mock

import pyarrow.parquet as pq

from shadowloop.records.base import derive_id
from shadowloop.records.messages import ToolRequest
from shadowloop.records.runs import OperatorAction
from shadowloop.server.facts.decisions import OperatorDecision
from shadowloop.server.facts.fact import SEPARATOR
from shadowloop.server.facts.outcomes import Outcome, RunVerdict
from shadowloop.server.facts.reviews import Review
from shadowloop.server.ingest.otlp_json import read_json
from shadowloop.server.pipeline.assembler import Assembler
from shadowloop.server.pipeline.tables import SCHEMAS
from shadowloop.server.storage.fact_reader import FactReader
from shadowloop.server.storage.fact_writer import FactWriter
from tests.support import otlp

DAY_NS = 86_400 * 10**9
_CHAT_SPAN = f"{2:016x}"
_NO_FIGURES = {"index", "traces", "charges", "judge_charges"}


def trace_of(chat, turn=0):
    return derive_id(chat, str(turn)).ljust(32, "0")


def turn_spans(chat, turn=0, *, agent="support", version="v1", at_s=0, **attributes):
    """Only the root, which comes last, says whose they are. `chat` is in all that was said."""
    trace, at_s = trace_of(chat, turn), at_s + 10 * turn
    said = [
        otlp.text("user", f"I am {chat}-secret, for time {earlier}") for earlier in range(turn + 1)
    ]
    refund = "refund", {"to": f"{chat}-secret", "turn": turn}
    root = {**otlp.agent(agent, version, chat), **attributes}
    return [
        otlp.span(2, 1, at_s, at_s + 1, otlp.chat(said, otlp.asks(*refund), (9, 1)), trace=trace),
        otlp.span(3, 1, at_s + 1, at_s + 2, otlp.tool(*refund, "sent", "call_1"), trace=trace),
        otlp.span(1, None, at_s, at_s + 2, root, trace=trace),
    ]


def facts_of(*spans):
    return read_json(otlp.request(*spans)).facts()


def follow_up_facts(chat, turn=0, charged_usd=0.25):
    """A shadow's outcome, a judge's verdict and a review, each of which quotes the turn."""
    trace, secret, now_ns = trace_of(chat, turn), f"{chat}-secret", time.time_ns()
    run_id = derive_id(trace, f"{1:016x}")
    shared = {"run_id": run_id, "definition": "d", "worker": "w", "charged_usd": charged_usd}
    times = {"started_ns": now_ns // DAY_NS * DAY_NS, "ended_ns": now_ns // DAY_NS * DAY_NS + 1}
    requests = (ToolRequest(None, "refund", f'{{"to": "{secret}", "twice": true}}'),)
    records = [
        Outcome(
            **shared,
            **times,
            step_id=_CHAT_SPAN,
            candidate="v2",
            result="answered",
            text=secret,
            requests=requests,
        ),
        RunVerdict(**shared, **times, key="k", model="judge", result="passed", reason=secret),
        Review(
            reference_run_id=run_id,
            candidate_run_id=derive_id(run_id, "v2", "d", "0"),
            step=1,
            difference="",
            verdict="reference",
            note=secret,
            is_blind=True,
            reviewed_ns=1,
        ),
    ]
    return [record.as_fact(trace, chat) for record in records]


def decided(chat):
    return OperatorDecision(
        "support", chat, (OperatorAction("refund", f'{{"to": "{chat}-secret"}}'),)
    ).as_fact()


def commit(writer, facts, days_ago=0):
    with mock.patch("shadowloop.server.storage.fact_writer.time") as clock:
        clock.time_ns.return_value = time.time_ns() - int(days_ago * DAY_NS)
        writer.commit(facts)


def populate(warehouse, users_by_chat, days_ago=lambda chat: 0):
    """Two turns each, all trials of one case, through two writers and with superseded rows."""
    chats = sorted(users_by_chat, key=days_ago, reverse=True)
    with FactWriter(warehouse.store) as one, FactWriter(warehouse.store) as other:
        for chat in chats:
            root = {"shadowloop.case": "refunds", "at_s": ord(chat[0])}
            first = turn_spans(chat, 0, **root, **{"user.id": users_by_chat[chat]})
            commit(one, facts_of(*first[:2]), days_ago(chat))
            commit(other, facts_of(first[2], *turn_spans(chat, 1, **root)), days_ago(chat))
        one.tidy()
        assemble(warehouse)
        for chat in chats:
            commit(one, follow_up_facts(chat), days_ago(chat))
    assemble(warehouse)


def assemble(warehouse):
    """Unlike `catch_up` it merges nothing, which leaves superseded rows, and is quicker."""
    with Assembler(warehouse) as assembler:
        assembler.assemble(FactReader(warehouse.store).watermarks())


def figures(warehouse):
    """The rows of every table that shows anything, less when they were stored."""
    assemble(warehouse)
    segments = [
        warehouse.store.backend.fetch(segment.entry) for segment in warehouse.segments.live()
    ]

    def stored(table):
        files = (segment / f"{table}.parquet" for segment in segments)
        return [
            row
            for file in files
            if file.exists()
            for row in pq.ParquetFile(file).read().to_pylist()
        ]

    superseded = {row["revision"] for row in stored("superseded")}
    return {
        table: sorted(
            repr({**row, "revision": None, "received_at": None})
            for row in stored(table)
            if row["revision"] not in superseded
        )
        for table in SCHEMAS.keys() - _NO_FIGURES
    }


def files_in(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file()
    }


def holding(files, *markers):
    """The names of the files that hold any of these texts, once they are decompressed."""
    wanted = [marker.encode() for marker in markers]
    return sorted(
        name
        for name, content in files.items()
        if (plain := name.encode() + _plain(name, content))
        and any(marker in plain for marker in wanted)
    )


def _plain(name, content):
    if name.endswith(".tar"):
        with tarfile.open(fileobj=io.BytesIO(content)) as archive:
            return b"".join(
                _plain(member.name, archive.extractfile(member).read()) for member in archive
            )
    # A Parquet file that is only just begun holds the first mark alone.
    if not (content.startswith(b"PAR1") and content[4:].endswith(b"PAR1")):
        return content
    # Read as dictionaries, a page also shows the values that no row uses any more.
    columns = [column.path for column in pq.ParquetFile(io.BytesIO(content)).schema]
    table = pq.ParquetFile(io.BytesIO(content), read_dictionary=columns).read()
    buffers = [
        buffer.to_pybytes()
        for column in table.columns
        for chunk in column.chunks
        for array in [getattr(chunk, "values", chunk)]
        for buffer in getattr(array, "dictionary", array).buffers()
        if buffer
    ]
    bodies = table["pieces"].to_pylist() if "pieces" in table.column_names else []
    return b"".join([content, *buffers, *map(SEPARATOR.join, bodies)])


class Watched:
    """A shelf that calls `pause` before each change, when a process could be killed."""

    def __init__(self, backend, pause):
        self._backend, self._pause = backend, pause

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def publish(self, name, **options):
        self._pause()
        self._backend.publish(name, **options)

    def write(self, name, note, lock=None):
        self._pause()
        self._backend.write(name, note, lock)

    def delete(self, entries):
        for entry in entries:
            self._pause()
            self._backend.delete([entry])
