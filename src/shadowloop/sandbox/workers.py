"""The warm processes in which a candidate's entry plays turns: one at a time, or all."""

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
GRACE_S = 10.0  # past the turn's own time limit, for a host whose interpreter is held
_LONGEST_MESSAGE = 256 * 2**20


def check_entry(candidate: EntrySettings) -> None:
    """Raises `InputError` for an entry that cannot be run as configured."""
    if not candidate.unconfined and (reason := why_unavailable()):
        raise InputError(
            f"run mode needs the kernel to confine the candidate: {reason}\n"
            "To run it with only its decorated tools intercepted, set unconfined = true."
        )
    entry_environment(candidate)
    if not entry_python(candidate).is_file():
        raise InputError(f"there is no Python at {entry_python(candidate)}")


@dataclass(frozen=True)
class HostOptions:
    """A host gets `variables` besides those that the candidate names."""

    variables: Mapping[str, str] = field(default_factory=dict)
    subprocesses_connect: bool = True


_PLAIN = HostOptions()


class SubprocessRunner:
    """Starts one whenever none is idle. The caller bounds how many turns are under way."""

    def __init__(self, candidate: EntrySettings, options: HostOptions = _PLAIN) -> None:
        check_entry(candidate)
        self._options = options
        self._candidate = candidate
        self._idle: list[_Host] = []
        self._has_started = False

    async def prepare(self) -> None:
        """An entry that cannot be imported is a mistake in the set-up, and no turn's failure."""
        if not self._has_started:
            self._idle.append(await _Host.started(self._candidate, self._options))
            self._has_started = True

    async def play(self, job: TurnRequest) -> TurnResult:
        try:
            host = (
                self._idle.pop()
                if self._idle
                else await _Host.started(self._candidate, self._options)
            )
        except InputError as error:
            return TurnResult(result="skipped", reason=str(error))
        played = None
        try:
            played = await host.play(job)
            return played
        finally:
            if played is None or played.is_stuck:
                await host.close()
            else:
                self._idle.append(host)

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().close()


class SharedSubprocessRunner:
    """Plays all turns at once in one process, where they share whatever the entry shares.

    One that died, or in which a turn is stuck, gets no new turns, and is closed after its last.
    """

    def __init__(self, candidate: EntrySettings, options: HostOptions = _PLAIN) -> None:
        check_entry(candidate)
        self._options = options
        self._candidate = candidate
        self._hosts: list[_CrowdedHost] = []
        self._starting = asyncio.Lock()

    async def prepare(self) -> None:
        await self._current()

    async def play(self, job: TurnRequest) -> TurnResult:
        try:
            host = await self._current()
        except InputError as error:
            return TurnResult(result="skipped", reason=str(error))
        played = await host.play(job)
        if host.is_spoilt and host.is_idle:
            await host.close()
        return played

    async def close(self) -> None:
        while self._hosts:
            await self._hosts.pop().close()

    async def _current(self) -> "_CrowdedHost":
        async with self._starting:
            if not self._hosts or self._hosts[-1].is_spoilt:
                self._hosts.append(await _CrowdedHost.started(self._candidate, self._options))
            return self._hosts[-1]


class _Host:
    _process: SandboxedProcess | UnsandboxedProcess
    _flags: tuple[str, ...] = ()

    def __init__(self, options: HostOptions) -> None:
        self._options = options
        self._owned = contextlib.AsyncExitStack()
        self._scratch = self._owned.enter_context(scratch_folder())
        self._output = self._owned.enter_context(tempfile.TemporaryFile("a+b", buffering=0))  # noqa: SIM115

    @classmethod
    async def started(cls, candidate: EntrySettings, options: HostOptions) -> Self:
        if (
            candidate.code
            and code_digest(candidate.folder, candidate.entry or "") != candidate.code
        ):
            raise InputError("the entry's code has changed; start again to test the new code")
        host = cls(options)
        try:
            await host._start(candidate)
        except BaseException:
            await host.close()
            raise
        return host

    async def _start(self, candidate: EntrySettings) -> None:
        ours, theirs = socket.socketpair()
        self._reader, self._writer = await asyncio.open_connection(
            sock=ours, limit=_LONGEST_MESSAGE
        )
        self._owned.callback(self._writer.close)
        with theirs:
            await self._launch(candidate, theirs.fileno())
        self._owned.push_async_callback(self._process.kill)

        problem = f'the entry "{candidate.entry}" cannot be loaded'
        try:
            line = await asyncio.wait_for(self._reader.readline(), START_S)
        except TimeoutError:
            raise InputError(f"{problem}: its import took over {START_S:g} s") from None
        if not line:
            advice = "; install shadowloop-sdk there" if candidate.python else ""
            raise InputError(
                f"{problem} by {entry_python(candidate)}: {self._last_words()}{advice}"
            )
        hello = Handshake.model_validate_json(line)
        if hello.shadowloop != PROTOCOL:
            raise InputError(f"{problem}: its environment needs this release of shadowloop")
        if hello.error:
            blocked = ", ".join(each.detail for each in await self._process.take_attempts())
            advice = ""
            if blocked:
                advice = f"; it was kept from {blocked}"
            elif candidate.env or candidate.unconfined or not self._options.variables:
                advice = "; it gets only the variables in env"
            raise InputError(f"{problem}: {hello.error}{advice}")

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

    async def play(self, job: TurnRequest) -> TurnResult:
        self._output.truncate(0)
        parts: list[TurnResult] = []
        try:
            async with asyncio.timeout(job.timeout_s + GRACE_S):
                self._writer.write(job.model_dump_json().encode() + b"\n")
                await self._writer.drain()
                while (
                    played := TurnResult.model_validate_json(await self._reader.readline())
                ).is_part:
                    parts.append(played)
        except TimeoutError:
            played = _lost(f"no answer within {job.timeout_s:g} s", parts)
        except (OSError, ValueError):
            played = _lost(f"the candidate's process died: {self._last_words()}", parts)
        return with_findings(played, await self._take_attempts())

    async def close(self) -> None:
        await self._owned.aclose()

    async def _take_attempts(self) -> list[Finding]:
        return [Finding(None, a.rule, a.detail) for a in await self._process.take_attempts()]

    def _last_words(self) -> str:
        size = os.fstat(self._output.fileno()).st_size
        tail = os.pread(self._output.fileno(), 2_000, max(size - 2_000, 0)).decode(errors="replace")
        return next(filter(None, map(str.strip, reversed(tail.splitlines()))), "it said nothing")


@dataclass
class _Awaited:
    """`end` is None where the process died first."""

    end: asyncio.Future[TurnResult | None]
    parts: list[TurnResult] = field(default_factory=list)
    attempts: list[Finding] = field(default_factory=list)


class _CrowdedHost(_Host):
    _flags = ("together",)

    def __init__(self, options: HostOptions) -> None:
        super().__init__(options)
        self.is_spoilt = False
        self._numbers = itertools.count()
        self._awaited: dict[int, _Awaited] = {}

    @property
    def is_idle(self) -> bool:
        return not self._awaited

    async def _start(self, candidate: EntrySettings) -> None:
        await super()._start(candidate)
        self._owned.callback(asyncio.create_task(self._listen()).cancel)

    async def play(self, job: TurnRequest) -> TurnResult:
        number, turn = next(self._numbers), _Awaited(asyncio.get_running_loop().create_future())
        self._awaited[number] = turn
        try:
            self._writer.write(b"%d %s\n" % (number, job.model_dump_json().encode()))
            await asyncio.wait([turn.end], timeout=job.timeout_s + GRACE_S)
            if not turn.end.done():
                played = _lost(f"no answer within {job.timeout_s:g} s", turn.parts)
            else:
                played = turn.end.result() or _lost(
                    f"the candidate's process died: {self._last_words()}", turn.parts
                )
            self.is_spoilt |= played.is_stuck
            # The kernel knows only the process, so every turn that is under way may be to blame.
            attempts = await self._take_attempts()
            for each in self._awaited.values():
                each.attempts += attempts
            return with_findings(played, dict.fromkeys(turn.attempts))
        finally:
            del self._awaited[number]

    async def _listen(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            while True:
                number, _, body = (await self._reader.readline()).partition(b" ")
                played = TurnResult.model_validate_json(body)
                if (turn := self._awaited.get(int(number))) is None:
                    continue  # it was given up
                if played.is_part:
                    turn.parts.append(played)
                else:
                    turn.end.set_result(played)
        self.is_spoilt = True
        for turn in self._awaited.values():
            if not turn.end.done():
                turn.end.set_result(None)


def with_findings(played: TurnResult, more: Iterable[Finding]) -> TurnResult:
    findings = (*played.play.findings, *more)
    return played.model_copy(update={"play": replace(played.play, findings=findings)})


def _lost(reason: str, parts: list[TurnResult]) -> TurnResult:
    """What the turn had written and spent by then still counts."""
    play = TurnTrace(
        steps=tuple(step for part in parts for step in part.play.steps),
        calls=tuple(call for part in parts for call in part.play.calls),
    )
    charged_usd = parts[-1].charged_usd if parts else 0.0
    return TurnResult(
        result="failed", reason=reason, play=play, charged_usd=charged_usd, is_stuck=True
    )
