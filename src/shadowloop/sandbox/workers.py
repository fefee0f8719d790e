"""The worker processes in which a candidate's entry runs turns, one at a time or all at once.

Workers are kept between turns, since importing an agent is slow. The code inside a worker is in
`sdk/candidate/worker.py`.
"""

import asyncio
import contextlib
import itertools
import os
import socket
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from shadowloop.records.errors import InputError
from shadowloop.records.runs import Finding, TurnTrace
from shadowloop.sandbox.entry import EntrySettings, code_digest, entry_environment, entry_python
from shadowloop.sandbox.process import (
    SandboxedProcess,
    UnsandboxedProcess,
    start_confined,
    start_unconfined,
    why_unavailable,
)
from shadowloop.sandbox.scratch import scratch_folder
from shadowloop.sdk.candidate.protocol import PROTOCOL, Handshake, TurnRequest, TurnResult

START_S = 120.0
"""How long a worker may take to import the entry."""

GRACE_S = 10.0
"""How long to wait past a turn's own time limit, which a blocked interpreter cannot enforce."""

_MAX_MESSAGE_BYTES = 256 * 2**20


def check_entry(candidate: EntrySettings) -> None:
    """Raise `InputError` if the entry cannot be run as configured."""
    if os.name == "nt":
        raise InputError("run mode cannot start its workers on Windows. Run shadowloop in Docker.")
    if not candidate.unconfined and (reason := why_unavailable()):
        raise InputError(
            f"run mode needs the kernel to confine the candidate: {reason}\n"
            "To run it with only its decorated tools intercepted, set unconfined = true."
        )
    entry_environment(candidate)
    if not entry_python(candidate).is_file():
        raise InputError(f"there is no Python at {entry_python(candidate)}")


@dataclass(frozen=True)
class WorkerOptions:
    """The settings of a worker that are not in the candidate's table."""

    variables: Mapping[str, str] = field(default_factory=dict)
    """Environment variables that it gets besides those that the candidate names."""

    subprocesses_connect: bool = True
    """Whether its subprocesses may reach the allowed endpoints too."""


_DEFAULT_OPTIONS = WorkerOptions()


class SubprocessRunner:
    """Runs each turn in a worker that has no other turn, and starts one if none is idle.

    The caller limits how many turns are under way.
    """

    def __init__(self, candidate: EntrySettings, options: WorkerOptions = _DEFAULT_OPTIONS) -> None:
        check_entry(candidate)
        self._options = options
        self._candidate = candidate
        self._idle: list[_Worker] = []
        self._has_started = False

    async def prepare(self) -> None:
        """Start the first worker, so that a broken entry raises `InputError` and fails no turn."""
        if not self._has_started:
            self._idle.append(await _Worker.start(self._candidate, self._options))
            self._has_started = True

    async def play(self, request: TurnRequest) -> TurnResult:
        """Run one turn. It is skipped if no worker can start."""
        try:
            worker = (
                self._idle.pop()
                if self._idle
                else await _Worker.start(self._candidate, self._options)
            )
        except InputError as error:
            return TurnResult(result="skipped", reason=str(error))
        result = None
        try:
            result = await worker.play(request)
            return result
        finally:
            if result is None or result.is_stuck:
                await worker.close()
            else:
                self._idle.append(worker)

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().close()


class SharedSubprocessRunner:
    """Runs all turns at once in one worker, where they share whatever state the entry has.

    A worker that died, or in which a turn is stuck, gets no new turns and is closed after its last.
    """

    def __init__(self, candidate: EntrySettings, options: WorkerOptions = _DEFAULT_OPTIONS) -> None:
        check_entry(candidate)
        self._options = options
        self._candidate = candidate
        self._workers: list[_SharedWorker] = []
        self._starting = asyncio.Lock()

    async def prepare(self) -> None:
        await self._current_worker()

    async def play(self, request: TurnRequest) -> TurnResult:
        try:
            worker = await self._current_worker()
        except InputError as error:
            return TurnResult(result="skipped", reason=str(error))
        result = await worker.play(request)
        if worker.is_retired and worker.is_idle:
            await worker.close()
        return result

    async def close(self) -> None:
        while self._workers:
            await self._workers.pop().close()

    async def _current_worker(self) -> "_SharedWorker":
        async with self._starting:
            if not self._workers or self._workers[-1].is_retired:
                self._workers.append(await _SharedWorker.start(self._candidate, self._options))
            return self._workers[-1]


class _Worker:
    """One worker process, which runs one turn at a time. Messages are lines of JSON on a socket."""

    _process: SandboxedProcess | UnsandboxedProcess
    _flags: tuple[str, ...] = ()

    def __init__(self, options: WorkerOptions) -> None:
        self._options = options
        self._resources = contextlib.AsyncExitStack()
        self._scratch = self._resources.enter_context(scratch_folder())
        self._output = self._resources.enter_context(tempfile.TemporaryFile("a+b", buffering=0))  # noqa: SIM115

    @classmethod
    async def start(cls, candidate: EntrySettings, options: WorkerOptions) -> Self:
        """Return a worker that has imported the entry. Raises `InputError` if it cannot."""
        if (
            candidate.code
            and code_digest(candidate.folder, candidate.entry or "") != candidate.code
        ):
            raise InputError(
                "the entry's code has changed; `serve` tests the new code once it loads, and any "
                "other command must be run again"
            )
        worker = cls(options)
        try:
            await worker._connect(candidate)
        except BaseException:
            await worker.close()
            raise
        return worker

    async def _connect(self, candidate: EntrySettings) -> None:
        parent_end, worker_end = socket.socketpair()
        self._reader, self._writer = await asyncio.open_connection(
            sock=parent_end, limit=_MAX_MESSAGE_BYTES
        )
        self._resources.callback(self._writer.close)
        with worker_end:
            await self._launch(candidate, worker_end.fileno())
        self._resources.push_async_callback(self._process.kill)

        problem = f'the entry "{candidate.entry}" cannot be loaded'
        try:
            line = await asyncio.wait_for(self._reader.readline(), START_S)
        except TimeoutError:
            raise InputError(f"{problem}: its import took over {START_S:g} s") from None
        if not line:
            advice = "; install shadowloop-sdk there" if candidate.python else ""
            raise InputError(
                f"{problem} by {entry_python(candidate)}: {self._last_output_line()}{advice}"
            )
        handshake = Handshake.model_validate_json(line)
        if handshake.shadowloop != PROTOCOL:
            raise InputError(f"{problem}: its environment needs this release of shadowloop")
        if handshake.error:
            blocked = ", ".join(attempt.detail for attempt in await self._process.take_attempts())
            advice = ""
            if blocked:
                advice = f"; it was kept from {blocked}"
            elif candidate.env or candidate.unconfined or not self._options.variables:
                advice = "; it gets only the variables in env"
            raise InputError(f"{problem}: {handshake.error}{advice}")

    async def _launch(self, candidate: EntrySettings, channel: int) -> None:
        folder, scratch = candidate.folder.absolute(), str(self._scratch)
        module = ("-P", "-m", "shadowloop.sdk.candidate.worker")
        command = [
            str(entry_python(candidate)),
            *module,
            str(channel),
            str(folder),
            str(candidate.entry),
            *self._flags,
        ]
        environment = {
            **self._options.variables,
            "HOME": scratch,
            "TMPDIR": scratch,
            **entry_environment(candidate),
        }
        output = self._output.fileno()
        if candidate.unconfined:
            self._process = await start_unconfined(command, environment, folder, channel, output)
        else:
            self._process = await start_confined(
                command,
                subprocesses_connect=self._options.subprocesses_connect,
                allow=candidate.allow,
                environment=environment,
                scratch=self._scratch,
                cwd=folder,
                pass_fds=[channel],
                output=output,
            )

    async def play(self, request: TurnRequest) -> TurnResult:
        self._output.truncate(0)
        parts: list[TurnResult] = []
        try:
            async with asyncio.timeout(request.timeout_s + GRACE_S):
                self._writer.write(request.model_dump_json().encode() + b"\n")
                await self._writer.drain()
                while (
                    result := TurnResult.model_validate_json(await self._reader.readline())
                ).is_part:
                    parts.append(result)
        except TimeoutError:
            result = _failed_result(f"no answer within {request.timeout_s:g} s", parts)
        except (OSError, ValueError):
            result = _failed_result(
                f"the candidate's process died: {self._last_output_line()}", parts
            )
        return with_findings(result, await self._take_attempts())

    async def close(self) -> None:
        await self._resources.aclose()

    async def _take_attempts(self) -> list[Finding]:
        attempts = await self._process.take_attempts()
        return [Finding(None, attempt.rule, attempt.detail) for attempt in attempts]

    def _last_output_line(self) -> str:
        size = os.fstat(self._output.fileno()).st_size
        tail = os.pread(self._output.fileno(), 2_000, max(size - 2_000, 0)).decode(errors="replace")
        return next(filter(None, map(str.strip, reversed(tail.splitlines()))), "it said nothing")


@dataclass
class _PendingTurn:
    """A turn that a shared worker is running."""

    end: asyncio.Future[TurnResult | None]
    """The final result, or None if the process died first."""

    parts: list[TurnResult] = field(default_factory=list)
    attempts: list[Finding] = field(default_factory=list)


class _SharedWorker(_Worker):
    """A worker that runs many turns at once. Each message begins with its turn's number."""

    _flags = ("together",)

    def __init__(self, options: WorkerOptions) -> None:
        super().__init__(options)
        self.is_retired = False
        self._numbers = itertools.count()
        self._pending: dict[int, _PendingTurn] = {}

    @property
    def is_idle(self) -> bool:
        return not self._pending

    async def _connect(self, candidate: EntrySettings) -> None:
        await super()._connect(candidate)
        self._resources.callback(asyncio.create_task(self._read_results()).cancel)

    async def play(self, request: TurnRequest) -> TurnResult:
        number, turn = next(self._numbers), _PendingTurn(asyncio.get_running_loop().create_future())
        self._pending[number] = turn
        try:
            self._writer.write(b"%d %s\n" % (number, request.model_dump_json().encode()))
            await asyncio.wait([turn.end], timeout=request.timeout_s + GRACE_S)
            if not turn.end.done():
                result = _failed_result(f"no answer within {request.timeout_s:g} s", turn.parts)
            else:
                result = turn.end.result() or _failed_result(
                    f"the candidate's process died: {self._last_output_line()}", turn.parts
                )
            self.is_retired |= result.is_stuck
            # The kernel knows only the process, so every turn that is under way may be to blame.
            attempts = await self._take_attempts()
            for pending in self._pending.values():
                pending.attempts += attempts
            return with_findings(result, dict.fromkeys(turn.attempts))
        finally:
            del self._pending[number]

    async def _read_results(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            while True:
                number, _, body = (await self._reader.readline()).partition(b" ")
                result = TurnResult.model_validate_json(body)
                if (turn := self._pending.get(int(number))) is None:
                    continue  # That turn has timed out.
                if result.is_part:
                    turn.parts.append(result)
                else:
                    turn.end.set_result(result)
        self.is_retired = True
        for turn in self._pending.values():
            if not turn.end.done():
                turn.end.set_result(None)


def with_findings(result: TurnResult, more: Iterable[Finding]) -> TurnResult:
    """Return the result with more findings added."""
    findings = (*result.play.findings, *more)
    return result.model_copy(update={"play": replace(result.play, findings=findings)})


def _failed_result(reason: str, parts: list[TurnResult]) -> TurnResult:
    """Return the result of a turn that never ended, with what it had done and spent so far."""
    trace = TurnTrace(
        steps=tuple(step for part in parts for step in part.play.steps),
        calls=tuple(call for part in parts for call in part.play.calls),
    )
    charged_usd = parts[-1].charged_usd if parts else 0.0
    return TurnResult(
        result="failed", reason=reason, play=trace, charged_usd=charged_usd, is_stuck=True
    )
