"""Agents that finish 20 runs and then get a signal. Prints how each ended, as JSON.

They are forked from this one process, so that the imports are paid for once.
"""

import asyncio
import ctypes
import faulthandler
import json
import multiprocessing
import os
import signal
import sys
import threading
import time
from pathlib import Path

import uvicorn
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

import shadowloop as sl
from shadowloop.sdk import configure

AGENTS = {}
READY, SAY_READY = os.pipe()


class ToFile(SpanExporter):
    def __init__(self, name):
        self.path = Path(name)
        self.path.touch()

    def export(self, spans):
        with self.path.open("a") as file:
            file.write("." * len(spans))
        return SpanExportResult.SUCCESS


def agent(function):
    AGENTS[function.__name__] = function
    return function


def work(exporter=None):
    if exporter:
        sl.configure(exporter=exporter)
    for _ in range(20):
        sl.agent(lambda: None)()


def ready():
    os.write(SAY_READY, b".")


def wait():
    ready()
    for _ in range(6000):  # a Python handler does not run if its signal came just before a sleep
        time.sleep(0.01)


@agent
def no_handler(exporter):
    work(exporter)
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    wait()


@agent
def hangup(exporter):
    no_handler(exporter)


@agent
def handler_before(exporter):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
    work(exporter)
    wait()


@agent
def handler_after(exporter):
    work(exporter)
    assert signal.signal(signal.SIGTERM, lambda *_: sys.exit(7)) is signal.SIG_DFL
    wait()


@agent
def handler_that_kills(exporter):
    def handle(number, _):
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
        os._exit(9)

    signal.signal(signal.SIGTERM, handle)
    work(exporter)
    wait()


@agent
def own_faulthandler(exporter):
    work(exporter)
    with Path("stacks").open("w") as stacks:
        faulthandler.register(signal.SIGTERM, stacks)
        sl.flush()
        work()
        ready()
        while not Path("stacks").read_text():
            time.sleep(0.01)
    sys.exit(7)


@agent
def asyncio_handler(exporter):
    async def main():
        work(exporter)
        stop = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
        ready()
        await stop.wait()

    asyncio.run(main())


@agent
def under_uvicorn(exporter):
    async def app(scope, receive, send):
        await receive()
        work(exporter)
        await send({"type": "lifespan.startup.complete"})
        ready()
        await receive()
        await send({"type": "lifespan.shutdown.complete"})

    uvicorn.run(app, uds="socket", log_level="error", loop="asyncio", http="h11", ws="none")


@agent
def off_the_main_thread(exporter):
    thread = threading.Thread(target=work, args=(exporter,))
    thread.start()
    thread.join()
    wait()


@agent
def stuck_in_c(exporter):
    work(exporter)
    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    ready()
    libc.pthread_mutex_lock(mutex)


@agent
def stuck_with_the_gil(exporter):
    work(exporter)
    sl.flush()
    while configure._processor.signals._handlers:
        time.sleep(0.01)
    libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    libc.write(SAY_READY, b".", 1)
    libc.pthread_mutex_lock(mutex)


@agent
def terminates_its_children(exporter):
    work(exporter)
    context = multiprocessing.get_context("fork")
    worked = context.Event()
    idle = context.Process(target=time.sleep, args=(60,))
    idle.start()
    idle.terminate()
    busy = context.Process(target=lambda: (work(), worked.set(), time.sleep(60)))
    busy.start()
    worked.wait()
    busy.terminate()
    for child in (idle, busy):
        child.join()
        assert child.exitcode == -signal.SIGTERM
    handler_after(None)


@agent
def collector_down(exporter):
    configure.EXIT_WAIT_S = 0.1
    exporter.export = lambda spans: SpanExportResult.FAILURE
    no_handler(exporter)


if __name__ == "__main__":
    os.environ["OTEL_BSP_SCHEDULE_DELAY"] = "600000"
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # which nohup would have ignored
    endings = {}
    for name, function in AGENTS.items():
        exporter = ToFile(name)
        if (child := os.fork()) == 0:
            function(exporter)
            sys.exit()
        os.read(READY, 1)
        os.kill(child, signal.SIGHUP if name == "hangup" else signal.SIGTERM)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        endings[name] = status, len(exporter.path.read_text())
    print(json.dumps(endings))
