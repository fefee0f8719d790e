"""CPU time, memory and disk at ten times the spans, steps, turns, conversations or files.

Each stage runs in a new process, after a tiny store has loaded whatever it needs.
"""

import gc
import itertools
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import orjson
from google.protobuf.json_format import MessageToJson
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from benchmarks import gauges
from benchmarks.figures import Figure
from benchmarks.model import Model
from benchmarks.traffic import Traffic
from benchmarks.workload import Transcript, record, requests
from shadowloop.server.config.file import load_config
from shadowloop.server.ingest.importer import import_files, read_file
from shadowloop.server.pipeline.assembler import Assembler, catch_up
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.report.query import build_report
from shadowloop.server.shadowing.backfill import backfill
from shadowloop.server.storage.fact_reader import FactReader
from shadowloop.server.storage.fact_writer import FactWriter
from shadowloop.server.storage.store import Store
from tests.support.chats import calls, result, says, transcript, user

AGENT = "support"
_SLACK = 1.5  # over the job's own growth, for noise and for sorting
_MIN_MB = 20  # a smaller rise is lost among the allocator's own steps

Transcripts = Sequence[Transcript]


@dataclass(frozen=True)
class Dimension:
    """`files` makes what is imported. A job that must carry each step's history grows 100 times."""

    name: str
    size: int
    files: Callable[[int, Transcripts], Iterable[bytes]]
    stages: Sequence[str]
    squared: Sequence[str] = ()


class Cost(NamedTuple):
    cpu_s: float
    memory_mb: float
    store_bytes: int


def measure(transcripts: Transcripts) -> Iterator[Figure]:
    for dimension in DIMENSIONS:
        small = costs(dimension, dimension.size, transcripts)
        large = costs(dimension, 10 * dimension.size, transcripts)
        yield Figure(dimension.name, 10 * dimension.size, against=dimension.size)
        for stage in dimension.stages:
            limit = _SLACK * (100 if stage in dimension.squared else 10)
            was, now = small[stage], large[stage]
            yield Figure(f"  {stage}, CPU s", now.cpu_s, against=was.cpu_s, at_most=limit)
            least_mb = max(was.memory_mb, _MIN_MB)
            yield Figure(f"  {stage}, MB more", now.memory_mb, against=least_mb, at_most=limit)
        was_kb, now_kb = (measured["report"].store_bytes / 1e3 for measured in (small, large))
        yield Figure("  compacted store, kB", now_kb, against=was_kb, at_most=_SLACK * 10)


def costs(dimension: Dimension, size: int, transcripts: Transcripts) -> dict[str, Cost]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "openai"])
    with (
        tempfile.TemporaryDirectory() as scratch,
        Model() as model,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):
        tiny, real = Path(scratch, "tiny"), Path(scratch, "real")
        _lay_out(real, dimension.files(size, transcripts), model)
        _lay_out(tiny, _turns(1, transcripts), model)
        return {stage: pool.submit(_cost, stage, tiny, real).result() for stage in dimension.stages}


def _lay_out(folder: Path, files: Iterable[bytes], model: Model) -> None:
    (folder / "input").mkdir(parents=True)
    for number, content in enumerate(files):
        (folder / "input" / f"{number:06}.jsonl").write_bytes(content)
    (folder / "candidate.py").write_text("def answer(turn):\n    return 'Done.'\n")
    (folder / "shadowloop.toml").write_text(
        model.step_candidate(AGENT)
        + f'[agents.{AGENT}.candidates.run]\nentry = "candidate:answer"\nconcurrency = 1'
    )


def _cost(stage: str, tiny: Path, real: Path) -> Cost:
    """A candidate's own process is left out."""
    gc.set_threshold(50_000, 20, 20)  # as the command does
    STAGES[stage](_warehouse(tiny))
    warehouse = _warehouse(real)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before_mb, started = gauges.resident_mb(os.getpid()), time.process_time()
    STAGES[stage](warehouse)
    cpu_s, peak_mb = time.process_time() - started, gauges.peak_mb(os.getpid())
    if stage == "report":  # the last before any shadow
        with FactWriter(warehouse.store) as writer:
            writer.tidy()
    return Cost(cpu_s, peak_mb - before_mb, gauges.folder_bytes(real / "store"))


def _warehouse(folder: Path) -> Warehouse:
    return Warehouse(Store.create(folder / "store"), load_config(folder / "shadowloop.toml"))


def _inputs(warehouse: Warehouse) -> list[Path]:
    return sorted(warehouse.store.root.with_name("input").iterdir())


def _commit_each(warehouse: Warehouse) -> None:
    """A fact file for each input, and none merged."""
    with FactWriter(warehouse.store) as writer:
        for file in _inputs(warehouse):
            writer.commit(read_file(file, None, itertools.count()))


def _assemble_in_passes(warehouse: Warehouse) -> None:
    """A pass for each commit, as `serve` makes when they come slowly."""
    warehouse.segments.clear()
    [(writer, last)] = FactReader(warehouse.store).watermarks().items()
    with Assembler(warehouse) as assembler:
        for commit in range(1, last + 1):
            assembler.assemble({writer: commit})
            assembler.tidy(idle=commit == last, grace_s=0)


def _shadow(warehouse: Warehouse, candidate: str) -> None:
    tally = backfill(warehouse, AGENT, candidate)
    if not tally.results["answered"] or tally.results["failed"]:
        raise RuntimeError("\n".join(tally.summary()))


STAGES: dict[str, Callable[[Warehouse], object]] = {
    "import": lambda warehouse: import_files(warehouse.store, _inputs(warehouse)),
    "commits": _commit_each,
    "assembly": catch_up,
    "assembly in passes": _assemble_in_passes,
    "report": build_report,
    "step mode": lambda warehouse: _shadow(warehouse, "step"),
    "run mode": lambda warehouse: _shadow(warehouse, "run"),
}


def _spans(runs: int, transcripts: Transcripts) -> list[bytes]:
    """The same real runs again and again, so that the spans grow exactly as they do."""
    some = [{**transcript, "agent": AGENT} for transcript in transcripts[:_RUNS_A_LAP]]
    return [_as_otlp_json(Traffic(some).bodies(-(-runs // _RUNS_A_LAP)))]


def _steps(steps: int, _: Transcripts) -> list[bytes]:
    return [orjson.dumps(_long_run(steps))]


def _steps_as_spans(steps: int, _: Transcripts) -> Iterator[bytes]:
    for body in requests(next(record([_long_run(steps)])), size=25)[0]:
        yield _as_otlp_json([body])


def _turns(turns: int, _: Transcripts) -> Iterator[bytes]:
    """A run a turn, which sends no history, and a file for every ten."""
    runs = record(map(_short_run, range(turns)), lambda number: "one")
    for body in requests((span for run in runs for span in run), size=60)[0]:
        yield _as_otlp_json([body])


def _conversations(count: int, _: Transcripts) -> list[bytes]:
    return [b"\n".join(orjson.dumps(_short_run(number, str(number))) for number in range(count))]


def _files(count: int, _: Transcripts) -> list[bytes]:
    return [orjson.dumps(_short_run(number, str(number))) for number in range(count)]


def _short_run(number: int, case: str | None = None) -> Transcript:
    return transcript(("read_page", {"page": number}), agent=AGENT, model="gpt-4o", case=case)


def _long_run(steps: int) -> Transcript:
    """Two steps a turn. Results are random, so compression cannot hide a history stored twice."""
    chance, messages = random.Random(0), []
    for page in range(steps // 2):
        messages += [
            user(f"Read page {page}."),
            calls(("read_page", {"page": page}, f"call_{page}")),
            result(chance.randbytes(200).hex(), f"call_{page}"),
            says(f"I have read page {page}."),
        ]
    return {**_short_run(0, "long"), "messages": messages}


def _as_otlp_json(bodies: Iterable[bytes]) -> bytes:
    messages = map(ExportTraceServiceRequest.FromString, bodies)
    return "\n".join(MessageToJson(message, indent=None) for message in messages).encode()


_RUNS_A_LAP = 20
_SHADOWS = ("step mode", "run mode")
_IMPORTED = ("import", "assembly", "report", *_SHADOWS)
_ARRIVING = ("commits", "assembly", "assembly in passes", "report")
DIMENSIONS = (
    Dimension("real runs, as spans", _RUNS_A_LAP, _spans, _IMPORTED),
    Dimension("steps of one transcript", 80, _steps, _IMPORTED, squared=_SHADOWS),
    Dimension("steps of one run, as spans", 50, _steps_as_spans, _ARRIVING, _ARRIVING[:3]),
    Dimension("turns of one conversation", 90, _turns, (*_ARRIVING, *_SHADOWS)),
    Dimension("conversations", 200, _conversations, _IMPORTED),
    Dimension("fact files", 100, _files, ("commits", "assembly", "report", "step mode")),
)
