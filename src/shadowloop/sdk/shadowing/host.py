"""A warm worker: `python -m ... FD FOLDER ENTRY` imports the entry once, then plays turns.

Messages are JSON, one a line, on the socket FD. The entry runs on the main thread, and an async
one always on the same event loop, since clients that are made at import bind to their first.
"""

import asyncio
import os
import pkgutil
import socket
import sys
import threading
from typing import Any, BinaryIO

from pydantic import BaseModel

from shadowloop.sdk.interceptor import Answer, Asked, Settle, process
from shadowloop.sdk.shadowing.jobs import PROTOCOL, Hello, Job
from shadowloop.sdk.shadowing.libraries import prepare_libraries
from shadowloop.sdk.shadowing.offshoots import Unanswering
from shadowloop.sdk.shadowing.playing import Entry, Playing, describe_failure

_UNWINDING_S = 2.0


class _BetweenTurns(Unanswering):
    """While the entry's module is imported, there is no recording to answer from."""

    def tool_called(self, asked: Asked) -> Answer | Settle:
        if asked.definition is None or not asked.definition.reads_with(asked.passed):
            raise RuntimeError(f"{asked.tool} was called outside a turn, and is not a read")
        return lambda result, error: None


def serve(channel: BinaryIO, folder: str, name: str) -> None:
    sys.path.insert(0, folder)
    process.interceptor = _BetweenTurns()
    try:
        prepare_libraries()
        entry = pkgutil.resolve_name(name)
        if not callable(entry):
            raise TypeError(f"{name} is not a function")
    except BaseException as error:  # noqa: BLE001 (the user's module may raise anything)
        _send(channel, Hello(shadowloop=PROTOCOL, error=describe_failure(error)))
        return
    _send(channel, Hello(shadowloop=PROTOCOL))
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    for line in channel:
        _play(channel, loop, entry, Job.model_validate_json(line))


def _play(channel: BinaryIO, loop: asyncio.AbstractEventLoop, entry: Entry, job: Job) -> None:
    playing, returned = Playing(job), threading.Event()

    def report() -> None:
        """From its own thread, so that a turn which never returns is still accounted for."""
        if not playing.stage.over.wait(job.timeout_s):
            playing.time_out()
        _send(channel, playing.played(is_stuck=not returned.wait(_UNWINDING_S)))

    reporter = threading.Thread(target=report, daemon=True)
    reporter.start()
    playing.stage.on_part = lambda part: _send(channel, part)
    process.interceptor = playing.stage
    if (pending := playing.start(entry)) is not None:
        loop.run_until_complete(playing.finish(pending))
    returned.set()
    reporter.join()


def _send(channel: BinaryIO, message: BaseModel) -> None:
    channel.write(message.model_dump_json().encode() + b"\n")
    channel.flush()


if __name__ == "__main__":
    descriptor, entry_folder, entry_name = sys.argv[1:]
    os.set_inheritable(int(descriptor), False)
    connection = socket.socket(fileno=int(descriptor))
    connection.setblocking(True)
    stream: Any = connection.makefile("rwb")
    serve(stream, entry_folder, entry_name)
    os._exit(0)  # without waiting for the candidate's threads
