"""Call an entry with one turn, whichever kind of function it is, and say what came of it."""

import asyncio
import contextvars
import inspect
import secrets
import tempfile
import traceback
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from opentelemetry import context as otel
from opentelemetry import trace

from shadowloop.records.attributes import SHADOW_TRACES
from shadowloop.records.runs import Finding
from shadowloop.sdk.interceptor import interceptor
from shadowloop.sdk.position import Scope, current_scope
from shadowloop.sdk.run import AgentDefinition, OpenRun
from shadowloop.sdk.shadowing.jobs import Job, Played
from shadowloop.sdk.shadowing.libraries import unprepared
from shadowloop.sdk.shadowing.stage import Stage
from shadowloop.sdk.snapshots import Snapshot
from shadowloop.sdk.turn import Turn

Entry = Callable[[Turn], Any]

_LONGEST_REPLY = 100_000


class Playing:
    """`start` calls the entry. If that gives something to await, `finish` must follow."""

    def __init__(self, job: Job, stage: Stage | None = None) -> None:
        self.stage = stage or Stage(job)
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

    def played(self, *, is_stuck: bool = False) -> Played:
        self._scratch.cleanup()
        return self.stage.played(self._reply, is_stuck=is_stuck)

    def _enter_shadow(self) -> None:
        """Spans begun here are not sampled. Any that are sent anyway show it in their trace id."""
        trace_id = int(SHADOW_TRACES + secrets.token_hex(8), 16)
        parent = trace.SpanContext(trace_id, 1 + secrets.randbits(63), is_remote=True)
        otel.attach(trace.set_span_in_context(trace.NonRecordingSpan(parent)))
        interceptor.set(self.stage)
        current_scope.set(Scope(OpenRun(AgentDefinition("shadow", None, None))))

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
