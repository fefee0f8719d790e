"""Dividing traces into shares, and what a Dask worker does with one."""

import pickle
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from importlib.metadata import version
from typing import Any, NamedTuple, TypeVar

from shadowloop.records.errors import InputError
from shadowloop.server.config.root import Config
from shadowloop.server.config.user_code import (
    forget_modules,
    source_files,
    with_user_code,
    without_user_code,
)
from shadowloop.server.facts.fact import Fact
from shadowloop.server.normalize.span_reader import SpanReader
from shadowloop.server.pipeline.trace_rows import (
    AssembledTraces,
    TraceKeys,
    TraceTask,
    assemble_traces,
)
from shadowloop.server.pipeline.traces import Trace
from shadowloop.server.pipeline.warehouse import code_version
from shadowloop.server.storage.fact_file import file_order
from shadowloop.server.storage.fact_reader import FactLocation

T = TypeVar("T")

_MAX_SHARE_BYTES = 4 * 2**20
_MIN_SHARE_BYTES = 128 * 2**10  # below this, sending a share costs more than its work
_SHARES_PER_THREAD = 2  # so that workers end at about the same time

_BYTES_PER_FACT = 500  # the Python objects around its text
_BYTES_PER_PIECE = 100
_BYTES_PER_REFERENCE = 8
_PIECES = Fact._fields.index("pieces")

# A function's result in a pickle, or the reason for a refusal, or None if no share was given.
TaskResult = bytes | str | None


def connected_traces(keys: Mapping[str, Collection[str]]) -> Iterator[list[str]]:
    """Yield the sets of traces that a chain of shared keys joins. `keys` has each trace's."""
    holders = defaultdict(list)
    for trace_id, trace_keys in keys.items():
        for key in trace_keys:
            holders[key].append(trace_id)
    visited: set[str] = set()
    for first in keys:
        members, waiting = [], [first]
        while waiting:
            trace_id = waiting.pop()
            if trace_id not in visited:
                visited.add(trace_id)
                members.append(trace_id)
                waiting += (other for key in keys[trace_id] for other in holders.pop(key, ()))
        if members:
            yield members


def partition(items: Sequence[T], size_of: Callable[[T], int], threads: int) -> Iterator[list[T]]:
    """Split items into shares. Neighbours stay together, since they often share a conversation."""
    sizes = list(map(size_of, items))
    even = sum(sizes) / (threads * _SHARES_PER_THREAD)
    full = min(max(even, _MIN_SHARE_BYTES), _MAX_SHARE_BYTES)
    share: list[T] = []
    total_bytes = 0
    for item, size in zip(items, sizes, strict=True):
        share.append(item)
        total_bytes += size
        if total_bytes >= full:
            yield share
            share, total_bytes = [], 0
    if share:
        yield share


class RawTrace:
    """A trace's undecoded facts. Each is held once, and so is each message that they repeat."""

    def __init__(self, trace_id: str) -> None:
        self.trace_id = trace_id
        self.size = 0
        self.groups: set[str] = set()
        self.locations: set[FactLocation] = set()  # beside those of its facts
        self._facts: dict[tuple[Any, ...], None] = {}  # plain tuples are the quickest to pickle
        self._pieces: dict[bytes, bytes] = {}

    def add(self, fact: Fact) -> None:
        known = self._pieces
        for piece in set(fact.pieces).difference(known):
            known[piece] = piece
            self.size += _BYTES_PER_PIECE + len(piece)
        pieces = tuple(map(known.__getitem__, fact.pieces))
        self._facts[*fact[:_PIECES], pieces, *fact[_PIECES + 1 :]] = None
        self.size += _BYTES_PER_FACT + _BYTES_PER_REFERENCE * len(pieces)
        self.groups.add(fact.group)

    def facts(self) -> Iterator[Fact]:
        for fields in self._facts:
            yield Fact._make((*fields[:_PIECES], list(fields[_PIECES]), *fields[_PIECES + 1 :]))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pieces": {}}


class TraceShare(NamedTuple):
    """The traces that one Dask task assembles."""

    traces: list[RawTrace]
    tasks: dict[str, TraceTask]


class ShareResult(NamedTuple):
    """A share's result. Its rows are right only for the conversations that it had whole."""

    keys_by_trace: dict[str, TraceKeys]
    assembled: AssembledTraces


def assemble_share(share: TraceShare, config: Config) -> ShareResult:
    """Decode a share's facts, and return its keys and rows."""
    traces = {raw.trace_id: Trace(raw.trace_id) for raw in share.traces}
    for raw in share.traces:
        traces[raw.trace_id].locations.update(raw.locations)
    reader = SpanReader(config, keep_prompts=False)
    # In this order, each prompt adds to the last, and only what it adds is parsed.
    for fact in sorted((fact for raw in share.traces for fact in raw.facts()), key=file_order):
        traces[fact.trace_id].add(fact, reader)
    keys_by_trace = {trace_id: TraceKeys.of(trace) for trace_id, trace in traces.items()}
    tables, finished = assemble_traces(traces, keys_by_trace, share.tasks, config)
    for trace_id, trace in finished.items():
        finished[trace_id] = trace._replace(
            case_entries=[run.encoded() for run in trace.case_entries]
        )
    return ShareResult(keys_by_trace, AssembledTraces(tables, finished))


@lru_cache(maxsize=1)
def release() -> str:
    """Return a description of this installation, which every worker's must equal."""
    return f"shadowloop {version('shadowloop')} (code and prices {code_version()[:8]})"


def pack_config(config: Config) -> bytes:
    """Pickle only the settings that assembly reads.

    The rest hold the addresses of alert channels and candidates.
    """
    agents = {
        name: without_user_code(agent).model_copy(update={"candidates": {}, "control": ()})
        for name, agent in config.agents.items()
    }
    bare = Config(attributes=config.attributes, prices=config.prices)
    return pickle.dumps(
        (bare.model_copy(update={"agents": agents}), config.folder, config.judgement)
    )


def task() -> Callable[[str, bytes, bytes | None], TaskResult]:
    """Return the function that Dask runs.

    A nested function is sent by value, so that it runs where shadowloop is older or absent.
    """

    def assemble(expected: str, config: bytes, share: bytes | None) -> TaskResult:
        import distributed

        name = f"worker {distributed.get_worker().address}"
        try:
            # The worker's own installation must answer, so this imports the module by name.
            from shadowloop.server.pipeline.dask import worker
        except ImportError as error:
            return f"{name} cannot import shadowloop ({error}); install {expected} there"
        if worker.release() != expected:
            return f"{name} has {worker.release()}; install {expected} there, and restart it"
        return worker.perform(name, config, share)

    return assemble


def perform(name: str, config: bytes, share: bytes | None) -> TaskResult:
    """Run a pickled function on its share, on the worker called `name`."""
    try:
        unpacked = _unpack_config(config)
    except InputError as error:
        return f"on {name}, {error}"
    if share is None:
        return None
    function, argument = pickle.loads(share)
    try:
        return pickle.dumps(function(argument, unpacked), pickle.HIGHEST_PROTOCOL)
    except Exception as error:  # noqa: BLE001 (Dask would log it with the task, which holds facts)
        return f"on {name}, a task failed with {type(error).__name__}"


@lru_cache(maxsize=8)
def _unpack_config(packed: bytes) -> Config:
    config: Config
    config, folder, judgement = pickle.loads(packed)
    advice = f"give it the same files in {folder} or on its PYTHONPATH"
    # A worker outlives edits, and must not keep a module as it was for an earlier configuration.
    for agent in config.agents.values() if folder else ():
        for name in filter(None, (agent.comparator, *agent.assertions.python)):
            forget_modules(folder, source_files(folder, name))
    try:
        config = with_user_code(config, folder) if folder else config
    except InputError as error:
        raise InputError(f"{error}; {advice}") from None
    if config.judgement != judgement:
        raise InputError(f"the code of a comparator or an assertion is not the same; {advice}")
    return config
