"""A warm worker, which imports a candidate's entry once and then calls it with each turn."""

import asyncio
import contextvars
import inspect
import os
import pkgutil
import secrets
import signal
import socket
import sys
import tempfile
import threading
import traceback
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from opentelemetry import context as otel
from opentelemetry import trace
from pydantic import BaseModel

from shadowloop.records.attributes import SHADOW_TRACES
from shadowloop.records.runs import Finding
from shadowloop.rules.prices import load_prices
from shadowloop.sdk.candidate import entry_source, outbound
from shadowloop.sdk.candidate.libraries import prepare_libraries, unprepared
from shadowloop.sdk.candidate.propagation import RefusingInterceptor
from shadowloop.sdk.candidate.protocol import (
    PROTOCOL,
    SETUP_VARIABLE,
    Handshake,
    ServiceSetup,
    TurnRequest,
    TurnResult,
)
from shadowloop.sdk.candidate.routing import TurnRouter
from shadowloop.sdk.candidate.tool_replay import ToolReplayer
from shadowloop.sdk.tracing.context import scope_variable
from shadowloop.sdk.tracing.interceptor import (
    OnResult,
    ToolInvocation,
    ToolOutcome,
    interceptor,
    process,
)
from shadowloop.sdk.tracing.run import AgentDefinition, OpenRun, Scope
from shadowloop.sdk.tracing.snapshots import Snapshot
from shadowloop.sdk.turn import Turn

Entry = Callable[[Turn], Any]

_LONGEST_REPLY = 100_000


class EntryCall:
    """`start` calls the entry. If that gives something to await, `finish` must follow."""

    def __init__(self, job: TurnRequest, stage: ToolReplayer | None = None) -> None:
        self.stage = stage or ToolReplayer(job)
        self._scratch = tempfile.TemporaryDirectory(prefix="turn-", ignore_cleanup_errors=True)
        self._turn = Turn(
            history=job.history,
            message=job.message,
            context=job.context,
            instructions=job.instructions,
            scratch=Path(self._scratch.name),
        )
        self._context = contextvars.Context()
        self._context.run(self._enter_shadow)
        self._reply: str | None = None

    def start(self, entry: Entry) -> Any:
        with self._ending():
            if unprepared:
                self.stage.stop("skipped", unprepared[0])
            result = self._context.run(entry, self._turn)
            if inspect.isawaitable(result) or isinstance(result, AsyncIterator):
                return result
            is_stream = isinstance(result, Iterator)
            self._take(self._context.run(list, result) if is_stream else [result])
        return None

    async def finish(self, pending: Any) -> None:
        """Some frameworks wait for ever for a tool that raised, so an ended turn is cancelled."""
        loop = asyncio.get_running_loop()
        task = loop.create_task(self._await(pending), context=self._context)
        self.stage.on_over = lambda: loop.call_soon_threadsafe(task.cancel)
        await asyncio.wait([task])

    def time_out(self) -> None:
        detail = f"no answer within {self.stage.job.timeout_s:g} s"
        self.stage.end("failed", detail, Finding(None, "max_seconds", detail))

    def build_result(self, *, is_stuck: bool = False) -> TurnResult:
        self._scratch.cleanup()
        return self.stage.build_result(self._reply, is_stuck=is_stuck)

    def _enter_shadow(self) -> None:
        """Spans begun here are not sampled. Any that are sent anyway show it in their trace id."""
        trace_id = int(SHADOW_TRACES + secrets.token_hex(8), 16)
        parent = trace.SpanContext(trace_id, 1 + secrets.randbits(63), is_remote=True)
        otel.attach(trace.set_span_in_context(trace.NonRecordingSpan(parent)))
        interceptor.set(self.stage)
        scope_variable.set(Scope(OpenRun(AgentDefinition("shadow", None, None))))

    async def _await(self, pending: Any) -> None:
        with self._ending():
            result = await pending if inspect.isawaitable(pending) else pending
            if isinstance(result, AsyncIterator):
                self._take([each async for each in result])
            else:
                self._take(list(result) if isinstance(result, Iterator) else [result])

    def _take(self, pieces: list[object]) -> None:
        """Where the entry gives no text, its model's last text stands for the reply."""
        if not self.stage.over.is_set() and pieces and all(type(each) is str for each in pieces):
            self._reply = Snapshot(_LONGEST_REPLY).text("".join(map(str, pieces)))
        self.stage.end("answered", None)

    @contextmanager
    def _ending(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # noqa: BLE001 (whatever the candidate raises is its failure)
            self.stage.end("failed", describe_failure(error))


def describe_failure(error: BaseException) -> str:
    """The exception, and the last line of the user's own code that it passed through."""
    ours = str(Path(__file__).parents[2])
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((ours, "<")) and "/lib/python" not in frame.filename
    ]
    where = f" ({Path(frames[-1].filename).name} line {frames[-1].lineno})" if frames else ""
    said = " ".join("".join(traceback.format_exception_only(error)).split())
    return Snapshot(300).text(said) + where


# A warm worker: `python -m ... FD FOLDER ENTRY` imports the entry once, then plays turns.
#
# Messages are JSON, one a line, on the socket FD. The entry runs on the main thread, and an async
# one always on the same event loop, since clients that are made at import bind to their first.
#
# With a last argument `together`, each turn begins as it arrives, and a sync entry runs in a thread
# for each. A line then starts with the number of its turn and a space.


_UNWINDING_S = 2.0
_LOOP_THREADS = 1024  # for `to_thread`, whose few by default would be a queue of our making

_sending = threading.Lock()


class _BetweenTurns(RefusingInterceptor):
    """While the entry's module is imported, there is no recording to answer from."""

    def tool_called(self, asked: ToolInvocation) -> ToolOutcome | OnResult:
        if asked.definition is None or not asked.definition.reads_with(asked.passed):
            raise RuntimeError(f"{asked.tool} was called outside a turn, and is not a read")
        return lambda result, error: None


def serve(channel: BinaryIO, folder: str, name: str, *, together: bool = False) -> None:
    process.interceptor = _BetweenTurns()
    try:
        prepare_libraries()
        entry = _import_entry(folder, name)
        if not callable(entry):
            raise TypeError(f"{name} is not a function")
    except BaseException as error:  # noqa: BLE001 (the user's module may raise anything)
        _send(channel, Handshake(shadowloop=PROTOCOL, error=describe_failure(error)))
        return
    if together:
        load_prices()
    _send(channel, Handshake(shadowloop=PROTOCOL))
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    if together:
        loop.set_default_executor(ThreadPoolExecutor(_LOOP_THREADS))
        _in_a_thread(lambda: _admit_turns(channel, loop, entry))
        loop.run_forever()
        return
    for line in channel:
        playing = EntryCall(TurnRequest.model_validate_json(line))
        process.interceptor = playing.stage
        _play(channel, b"", entry, playing, loop.run_until_complete)


def _import_entry(folder: str, name: str) -> Any:
    if SETUP_VARIABLE not in os.environ:
        sys.path.insert(0, folder)
        return pkgutil.resolve_name(name)
    setup = ServiceSetup.model_validate_json(os.environ.pop(SETUP_VARIABLE))
    sys.path[:], sys.argv[:] = setup.path, setup.argv
    outbound.model_endpoints = setup.model_endpoints
    return entry_source.load(setup.source)


def _admit_turns(channel: BinaryIO, loop: asyncio.AbstractEventLoop, entry: Entry) -> None:
    """Off the loop, so that a turn's clock runs while another turn blocks that."""

    def on_the_loop(work: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(work, loop).result()

    crowd = None
    try:
        for line in channel:
            number, _, body = line.partition(b" ")
            job = TurnRequest.model_validate_json(body)
            process.interceptor = crowd = crowd or TurnRouter(job)
            playing = EntryCall(job, crowd.admit(job))
            _in_a_thread(partial(_play, channel, number + b" ", entry, playing, on_the_loop))
    finally:
        os._exit(0)  # the loop may be blocked, and nobody is left to hear from it


def _play(
    channel: BinaryIO,
    prefix: bytes,
    entry: Entry,
    playing: EntryCall,
    run: Callable[[Coroutine[Any, Any, None]], None],
) -> None:
    returned = threading.Event()

    def report() -> None:
        """From its own thread, so that a turn which never returns is still accounted for."""
        if not playing.stage.over.wait(playing.stage.job.timeout_s):
            playing.time_out()
        _send(channel, playing.build_result(is_stuck=not returned.wait(_UNWINDING_S)), prefix)

    reporter = _in_a_thread(report)
    playing.stage.on_part = lambda part: _send(channel, part, prefix)
    if (pending := playing.start(entry)) is not None:
        run(playing.finish(pending))
    returned.set()
    reporter.join()


def _in_a_thread(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread


def _send(channel: BinaryIO, message: BaseModel, prefix: bytes = b"") -> None:
    line = prefix + message.model_dump_json().encode() + b"\n"
    try:
        with _sending:
            channel.write(line)
            channel.flush()
    except OSError:
        os.killpg(0, signal.SIGKILL)  # the parent is gone, and nobody else would end this turn


if __name__ == "__main__":
    descriptor, entry_folder, entry_name, *flags = sys.argv[1:]
    os.set_inheritable(int(descriptor), False)
    connection = socket.socket(fileno=int(descriptor))
    connection.setblocking(True)
    stream: Any = connection.makefile("rwb")
    serve(stream, entry_folder, entry_name, together="together" in flags)
    os._exit(0)  # without waiting for the candidate's threads
