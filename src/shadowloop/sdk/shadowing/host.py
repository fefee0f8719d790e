"""A warm worker: `python -m ... FD FOLDER ENTRY` imports the entry once, then plays turns.

Messages are JSON, one a line, on the socket FD. The entry runs on the main thread, and an async
one always on the same event loop, since clients that are made at import bind to their first.

With a last argument `together`, each turn begins as it arrives, and a sync entry runs in a thread
for each. A line then starts with the number of its turn and a space.
"""

import asyncio
import os
import pkgutil
import signal
import socket
import sys
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, BinaryIO

from pydantic import BaseModel

from shadowloop.rules.prices import load_prices
from shadowloop.sdk.interceptor import Answer, Asked, Settle, process
from shadowloop.sdk.shadowing import entry_source, outbound
from shadowloop.sdk.shadowing.crowd import Crowd
from shadowloop.sdk.shadowing.jobs import PROTOCOL, SETUP_VARIABLE, Hello, Job, ServiceSetup
from shadowloop.sdk.shadowing.libraries import prepare_libraries
from shadowloop.sdk.shadowing.offshoots import Unanswering
from shadowloop.sdk.shadowing.playing import Entry, Playing, describe_failure

_UNWINDING_S = 2.0
_LOOP_THREADS = 1024  # for `to_thread`, whose few by default would be a queue of our making

_sending = threading.Lock()


class _BetweenTurns(Unanswering):
    """While the entry's module is imported, there is no recording to answer from."""

    def tool_called(self, asked: Asked) -> Answer | Settle:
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
        _send(channel, Hello(shadowloop=PROTOCOL, error=describe_failure(error)))
        return
    if together:
        load_prices()
    _send(channel, Hello(shadowloop=PROTOCOL))
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    if together:
        loop.set_default_executor(ThreadPoolExecutor(_LOOP_THREADS))
        _in_a_thread(lambda: _admit_turns(channel, loop, entry))
        loop.run_forever()
        return
    for line in channel:
        playing = Playing(Job.model_validate_json(line))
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
            job = Job.model_validate_json(body)
            process.interceptor = crowd = crowd or Crowd(job)
            playing = Playing(job, crowd.admit(job))
            _in_a_thread(partial(_play, channel, number + b" ", entry, playing, on_the_loop))
    finally:
        os._exit(0)  # the loop may be blocked, and nobody is left to hear from it


def _play(
    channel: BinaryIO,
    prefix: bytes,
    entry: Entry,
    playing: Playing,
    run: Callable[[Coroutine[Any, Any, None]], None],
) -> None:
    returned = threading.Event()

    def report() -> None:
        """From its own thread, so that a turn which never returns is still accounted for."""
        if not playing.stage.over.wait(playing.stage.job.timeout_s):
            playing.time_out()
        _send(channel, playing.played(is_stuck=not returned.wait(_UNWINDING_S)), prefix)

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
