"""A warm worker process, which imports a candidate's entry once and calls it for each turn.

It is started as `python -m shadowloop.sdk.candidate.worker FD FOLDER ENTRY`. Messages are JSON, one
a line, on the socket FD. The entry runs on the main thread. An async entry always runs on the same
event loop, because clients that are created at import bind to their first one.

With a last argument `together`, each turn begins as it arrives, and a sync entry gets a thread for
each. Every line then starts with the number of its turn and a space.
"""

import asyncio
import contextvars
import gc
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
from shadowloop.sdk.candidate.libraries import patch_errors, prepare_libraries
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

_MAX_REPLY_CHARS = 100_000

_UNWIND_TIMEOUT_S = 2.0
# `asyncio.to_thread` has few threads by default, which would make concurrent turns queue.
_LOOP_THREADS = 1024

_send_lock = threading.Lock()


def serve(channel: BinaryIO, folder: str, name: str, *, together: bool = False) -> None:
    """Import the entry `name` from `folder`, and run turns until the channel closes."""
    process.interceptor = _ImportInterceptor()
    try:
        with _collecting_rarely():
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
        _start_thread(lambda: _admit_turns(channel, loop, entry))
        loop.run_forever()
        return
    for line in channel:
        call = EntryCall(TurnRequest.model_validate_json(line))
        process.interceptor = call.replayer
        _run_turn(channel, b"", entry, call, loop.run_until_complete)


class EntryCall:
    """One call of the entry, in a context of its own in which tool calls are intercepted."""

    def __init__(self, turn_request: TurnRequest, replayer: ToolReplayer | None = None) -> None:
        self.replayer = replayer or ToolReplayer(turn_request)
        self._scratch = tempfile.TemporaryDirectory(prefix="turn-", ignore_cleanup_errors=True)
        self._turn = Turn(
            history=turn_request.history,
            message=turn_request.message,
            context=turn_request.context,
            instructions=turn_request.instructions,
            scratch=Path(self._scratch.name),
        )
        self._context = contextvars.Context()
        self._context.run(self._enter_shadow)
        self._reply: str | None = None

    def start(self, entry: Entry) -> Any:
        """Call the entry. If this returns anything but None, pass that to `finish`."""
        with self._failing_on_error():
            if patch_errors:
                self.replayer.stop("skipped", patch_errors[0])
            result = self._context.run(entry, self._turn)
            if inspect.isawaitable(result) or isinstance(result, AsyncIterator):
                return result
            is_stream = isinstance(result, Iterator)
            self._set_reply(self._context.run(list, result) if is_stream else [result])
        return None

    async def finish(self, pending: Any) -> None:
        """Await the entry's result, and cancel it when the turn ends.

        Some frameworks would otherwise wait for ever for a tool that raised.
        """
        loop = asyncio.get_running_loop()
        task = loop.create_task(self._await(pending), context=self._context)
        self.replayer.on_over = lambda: loop.call_soon_threadsafe(task.cancel)
        await asyncio.wait([task])

    def time_out(self) -> None:
        detail = f"no answer within {self.replayer.turn_request.timeout_s:g} s"
        self.replayer.end("failed", detail, Finding(None, "max_seconds", detail))

    def build_result(self, *, is_stuck: bool = False) -> TurnResult:
        self._scratch.cleanup()
        return self.replayer.build_result(self._reply, is_stuck=is_stuck)

    def _enter_shadow(self) -> None:
        """Set up the turn's context.

        Spans that begin in it are not sampled. Any that are sent anyway are marked by their trace
        id.
        """
        trace_id = int(SHADOW_TRACES + secrets.token_hex(8), 16)
        parent = trace.SpanContext(trace_id, 1 + secrets.randbits(63), is_remote=True)
        otel.attach(trace.set_span_in_context(trace.NonRecordingSpan(parent)))
        interceptor.set(self.replayer)
        scope_variable.set(Scope(OpenRun(AgentDefinition("shadow", None, None))))

    async def _await(self, pending: Any) -> None:
        with self._failing_on_error():
            result = await pending if inspect.isawaitable(pending) else pending
            if isinstance(result, AsyncIterator):
                self._set_reply([chunk async for chunk in result])
            else:
                self._set_reply(list(result) if isinstance(result, Iterator) else [result])

    def _set_reply(self, chunks: list[object]) -> None:
        """End the turn as answered. If the entry gave no text, the model's last text is used."""
        if (
            not self.replayer.over.is_set()
            and chunks
            and all(type(chunk) is str for chunk in chunks)
        ):
            self._reply = Snapshot(_MAX_REPLY_CHARS).text("".join(map(str, chunks)))
        self.replayer.end("answered", None)

    @contextmanager
    def _failing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # noqa: BLE001 (any exception fails the turn)
            self.replayer.end("failed", describe_failure(error))


def describe_failure(error: BaseException) -> str:
    """Return the exception's text, with the last line of the user's code that it passed through."""
    package_folder = str(Path(__file__).parents[2])
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((package_folder, "<"))
        and "/lib/python" not in frame.filename
    ]
    where = f" ({Path(frames[-1].filename).name} line {frames[-1].lineno})" if frames else ""
    message = " ".join("".join(traceback.format_exception_only(error)).split())
    return Snapshot(300).text(message) + where


class _ImportInterceptor(RefusingInterceptor):
    """Lets only reads run while the entry's module is imported, since there is no recording yet."""

    def tool_called(self, invocation: ToolInvocation) -> ToolOutcome | OnResult:
        if invocation.definition is None or not invocation.definition.reads_with(invocation.passed):
            raise RuntimeError(f"{invocation.tool} was called outside a turn, and is not a read")
        return lambda result, error: None


@contextmanager
def _collecting_rarely() -> Iterator[None]:
    """Keep the garbage collector from going through a framework's modules again and again."""
    usual = gc.get_threshold()
    gc.set_threshold(100_000)
    ours = gc.get_threshold()
    try:
        yield
    finally:
        gc.freeze()
        if gc.get_threshold() == ours:  # The entry's module may have set its own.
            gc.set_threshold(*usual)


def _import_entry(folder: str, name: str) -> Any:
    if SETUP_VARIABLE not in os.environ:
        sys.path.insert(0, folder)
        return pkgutil.resolve_name(name)
    setup = ServiceSetup.model_validate_json(os.environ.pop(SETUP_VARIABLE))
    sys.path[:], sys.argv[:] = setup.path, setup.argv
    outbound.model_endpoints = setup.model_endpoints
    return entry_source.load(setup.source)


def _admit_turns(channel: BinaryIO, loop: asyncio.AbstractEventLoop, entry: Entry) -> None:
    """Start each turn as it arrives.

    This runs in its own thread, so that a turn's clock starts even while another blocks the loop.
    """

    def run_on_loop(work: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(work, loop).result()

    router = None
    try:
        for line in channel:
            number, _, body = line.partition(b" ")
            turn_request = TurnRequest.model_validate_json(body)
            process.interceptor = router = router or TurnRouter(turn_request)
            call = EntryCall(turn_request, router.admit(turn_request))
            _start_thread(partial(_run_turn, channel, number + b" ", entry, call, run_on_loop))
    finally:
        # The parent has gone, and the loop may be blocked, so exit at once.
        os._exit(0)


def _run_turn(
    channel: BinaryIO,
    prefix: bytes,
    entry: Entry,
    call: EntryCall,
    run: Callable[[Coroutine[Any, Any, None]], None],
) -> None:
    returned = threading.Event()

    def report() -> None:
        """Send the result. It has its own thread, in case the entry never returns."""
        if not call.replayer.over.wait(call.replayer.turn_request.timeout_s):
            call.time_out()
        _send(channel, call.build_result(is_stuck=not returned.wait(_UNWIND_TIMEOUT_S)), prefix)

    reporter = _start_thread(report)
    call.replayer.on_part = lambda part: _send(channel, part, prefix)
    if (pending := call.start(entry)) is not None:
        run(call.finish(pending))
    returned.set()
    reporter.join()


def _start_thread(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread


def _send(channel: BinaryIO, message: BaseModel, prefix: bytes = b"") -> None:
    line = prefix + message.model_dump_json().encode() + b"\n"
    try:
        with _send_lock:
            channel.write(line)
            channel.flush()
    except OSError:
        # The parent has gone, and nobody else would end this turn.
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    descriptor, entry_folder, entry_name, *flags = sys.argv[1:]
    os.set_inheritable(int(descriptor), False)
    connection = socket.socket(fileno=int(descriptor))
    connection.setblocking(True)
    stream: Any = connection.makefile("rwb")
    serve(stream, entry_folder, entry_name, together="together" in flags)
    # Exit without waiting for the candidate's threads.
    os._exit(0)
