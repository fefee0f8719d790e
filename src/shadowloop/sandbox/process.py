"""Starting a worker's process, inside the sandbox or, on request, outside it."""

import asyncio
import contextlib
import functools
import json
import logging
import os
import platform
import re
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from shadowloop.records.errors import ShadowloopError
from shadowloop.sandbox.forwarding import Forwarder, parse_allow_list
from shadowloop.sandbox.launcher import landlock
from shadowloop.sandbox.launcher.protocol import MAX_MESSAGE_BYTES, Endpoint, LaunchPlan, Rule
from shadowloop.sandbox.launcher.syscalls import ARCHITECTURES
from shadowloop.sandbox.scratch import scratch_folder

# This version lets the watcher give a descriptor to a paused system call.
_MIN_KERNEL = (5, 9)

_PTRACE_ADVICE = "Set the sysctl kernel.yama.ptrace_scope to 1 or 0."
_SECCOMP_ADVICE = (
    "The sandbox needs seccomp's user notification. The default profiles of Docker and Kubernetes "
    "allow it. It is missing under gVisor, under an emulated processor, and inside another "
    "sandbox that uses it."
)

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 100

_START_TIMEOUT_S = 30
_STOP_TIMEOUT_S = 5
# This is more than the channel can hold, so one read takes all that was sent before it.
_MAX_MESSAGES_PER_READ = 4096
_LAUNCH = "import sys; sys.path.append(sys.argv[1]); from launcher.start import main; main()"


@dataclass(frozen=True)
class BlockedAttempt:
    """A connection or a write that the sandbox refused. `detail` is a "host:port" or a path."""

    rule: Rule
    detail: str


class SandboxedProcess:
    """A command that runs in the sandbox.

    Get one from `start_confined`, and use it on the event loop that started it.
    """

    def __init__(
        self, launcher: subprocess.Popen[bytes], channel: socket.socket, allow: list[Endpoint]
    ) -> None:
        self._launcher = launcher
        self._channel = channel
        self._allow = allow
        self._forwarder = Forwarder()
        self._attempts: dict[BlockedAttempt, None] = {}
        self._status: int = -signal.SIGKILL
        self._failure: str | None = None
        self._started = False
        self._start_finished = asyncio.Event()
        self._channel_closed = asyncio.Event()
        channel.setblocking(False)
        asyncio.get_running_loop().add_reader(channel.fileno(), self._read)
        self._cleanup = asyncio.create_task(self._clean_up_at_end())

    async def take_attempts(self) -> list[BlockedAttempt]:
        """Return the first `MAX_ATTEMPTS` distinct attempts since the last call, in order."""
        self._read()
        attempts, self._attempts = self._attempts, {}
        return list(attempts)

    async def wait(self) -> int:
        """Wait for the command and its descendants. Return its status, negative for a signal."""
        await asyncio.shield(self._cleanup)
        return self._status

    async def kill(self) -> None:
        """End the command and its descendants, and free everything. Safe to call again."""
        if not self._channel_closed.is_set():
            # Asked this way, the launcher exits only after the last descendant has.
            self._channel.shutdown(socket.SHUT_WR)
        await asyncio.wait([self._cleanup], timeout=_STOP_TIMEOUT_S)
        self._launcher.kill()
        await self.wait()

    async def _wait_until_started(self) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._start_finished.wait(), _START_TIMEOUT_S)
        if not self._started:
            raise _cannot_start(self._failure or "the launcher gave no answer")

    def _read(self) -> None:
        if self._channel_closed.is_set():
            return
        for _ in range(_MAX_MESSAGES_PER_READ):
            try:
                data, descriptors, _, _ = socket.recv_fds(self._channel, MAX_MESSAGE_BYTES, 1)
            except BlockingIOError:
                return
            if not data:
                asyncio.get_running_loop().remove_reader(self._channel.fileno())
                self._channel_closed.set()
                self._start_finished.set()
                return
            self._handle_message(data, descriptors)

    def _handle_message(self, data: bytes, descriptors: list[int]) -> None:
        kind, text = json.loads(data)
        if kind == "connection":
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
                self._forwarder.add(socket.socket(fileno=descriptor), self._allow[int(text)])
        elif kind == "started":
            self._started = True
            self._start_finished.set()
        elif kind == "exited":
            self._status = int(text)
        elif kind == "failed":
            self._failure = self._failure or text
            if self._started:
                log.warning("A candidate was stopped because its watcher failed: %s", text)
        elif len(self._attempts) < MAX_ATTEMPTS:
            self._attempts[BlockedAttempt(kind, text)] = None

    async def _clean_up_at_end(self) -> None:
        try:
            await self._channel_closed.wait()
        finally:
            # This ends the launcher. It must also run on cancellation, as when the loop shuts down.
            asyncio.get_running_loop().remove_reader(self._channel.fileno())
            self._channel_closed.set()
            self._channel.close()
            await self._forwarder.close()
            await asyncio.to_thread(self._launcher.wait)


@dataclass(frozen=True)
class UnsandboxedProcess:
    """A command that runs outside the sandbox, with the interface of `SandboxedProcess`."""

    process: asyncio.subprocess.Process

    async def take_attempts(self) -> list[BlockedAttempt]:
        """Return no attempts, since nothing is blocked."""
        return []

    async def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        await self.process.wait()


async def start_confined(
    command: Sequence[str],
    *,
    allow: Sequence[str],
    environment: Mapping[str, str],
    scratch: Path,
    cwd: Path,
    pass_fds: Sequence[int] = (),
    output: int | None = None,
    subprocesses_connect: bool = True,
) -> SandboxedProcess:
    """Run `command` so that it reaches only `allow` ("host:port") and writes only in `scratch`.

    `environment` is all that the command gets. `pass_fds` keep their numbers. `output` takes its
    stdout and stderr, which are otherwise discarded. If any part of the confinement cannot be set
    up, this raises `ShadowloopError` and the command never runs. If the caller dies first,
    `scratch` is emptied. Without `subprocesses_connect`, only its own process reaches `allow`.
    """
    if reason := _why_unsupported():
        raise ShadowloopError(reason)
    endpoints = parse_allow_list(allow)
    try:
        with contextlib.ExitStack() as on_failure:
            parent_end, launcher_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            on_failure.enter_context(parent_end)
            with launcher_end:
                plan = LaunchPlan(
                    command=list(command),
                    allow=endpoints,
                    environment=dict(environment),
                    scratch=_real_folder(scratch),
                    cwd=_real_folder(cwd),
                    pass_fds=sorted(set(pass_fds)),
                    channel_fd=launcher_end.fileno(),
                    parent_pid=os.getpid(),
                    landlock_version=landlock.version(),
                    tracing_needs_capability=_ptrace_scope() > 1,
                    subprocesses_connect=subprocesses_connect,
                )
                launcher = _start_launcher(plan, output)
            on_failure.pop_all()
    except OSError as error:
        raise _cannot_start(str(error)) from error

    confined = SandboxedProcess(launcher, parent_end, endpoints)
    try:
        await confined._wait_until_started()
    except BaseException:
        await confined.kill()
        raise
    return confined


async def start_unconfined(
    command: Sequence[str], environment: Mapping[str, str], cwd: Path, channel: int, output: int
) -> UnsandboxedProcess:
    """Run `command` with no sandbox. It keeps the descriptor `channel`, and writes to `output`."""
    process = await asyncio.create_subprocess_exec(
        *command,
        env=environment,
        cwd=cwd,
        pass_fds=[channel],
        stdin=asyncio.subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=True,
    )
    return UnsandboxedProcess(process)


@functools.cache
def why_unavailable() -> str | None:
    """Return why this machine cannot run a sandbox and what to do, or None if it can.

    The first call finds out by starting one.
    """
    if reason := _why_unsupported():
        return reason
    # The probe gets its own thread, because the caller's may be running an event loop.
    with scratch_folder() as folder, ThreadPoolExecutor(1) as thread:
        try:
            thread.submit(asyncio.run, _probe(folder)).result()
        except ShadowloopError as error:
            return f"{error}. {_likely_fix()}"
    return None


def _why_unsupported() -> str | None:
    """Return why the operating system or processor rules out a sandbox, if it does."""
    system = platform.system()
    if system != "Linux":
        name = "macOS" if system == "Darwin" else system
        return f"Confinement needs Linux, and this is {name}. Run shadowloop in Docker."
    if platform.machine() not in ARCHITECTURES or sys.maxsize < 2**32:
        return f"Confinement needs a 64-bit Python on x86_64 or aarch64, not {platform.machine()}."
    release = platform.release()
    if tuple(int(part) for part in re.findall(r"\d+", release)[:2]) < _MIN_KERNEL:
        return f"Confinement needs Linux 5.9 or later, and this is {release}. Upgrade the kernel."
    return None


def _likely_fix() -> str:
    """Return the likeliest fix on a supported system where the set-up failed."""
    return _PTRACE_ADVICE if _ptrace_scope() > 1 else _SECCOMP_ADVICE


def _ptrace_scope() -> int:
    """Return how far Yama limits the reading of other processes, from 0 to 3."""
    try:
        return int(Path("/proc/sys/kernel/yama/ptrace_scope").read_text())
    except OSError:
        return 0


async def _probe(folder: Path) -> None:
    """Raise `ShadowloopError` unless a write outside the sandbox is blocked and recorded."""
    scratch, outside = folder / "scratch", folder / "outside"
    await asyncio.to_thread(scratch.mkdir)
    command = [sys.executable, "-I", "-S", "-c", f"open({str(outside)!r}, 'w')"]
    confined = await start_confined(
        command,
        allow=["localhost:443"],
        environment=_python_variables(),
        scratch=scratch,
        cwd=scratch,
    )
    await confined.wait()
    recorded = BlockedAttempt("blocked_write", str(outside)) in await confined.take_attempts()
    if not recorded or await asyncio.to_thread(outside.exists):
        raise _cannot_start("a trial write was not both blocked and recorded")


def _start_launcher(plan: LaunchPlan, output: int | None) -> subprocess.Popen[bytes]:
    # The plan holds keys, so it stays in memory. Some builds of Python, as conda's, lack the call.
    in_memory = hasattr(os, "memfd_create")
    with (
        os.fdopen(os.memfd_create("plan"), "w+b") if in_memory else tempfile.TemporaryFile()
    ) as plan_file:
        plan_file.write(plan.encode())
        plan_file.seek(0)
        return subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _LAUNCH, str(Path(__file__).absolute().parent)],
            env=_python_variables(),
            stdin=plan_file,
            stdout=subprocess.DEVNULL if output is None else output,
            stderr=subprocess.STDOUT,
            pass_fds=[plan.channel_fd, *plan.pass_fds],
            # A new session keeps the terminal's Ctrl-C away, which is for the parent to act on.
            start_new_session=True,
        )


def _python_variables() -> dict[str, str]:
    return {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ}


def _real_folder(path: Path) -> str:
    if not path.is_dir():
        raise _cannot_start(f"{path} is not a folder")
    return str(path.resolve())


def _cannot_start(cause: str) -> ShadowloopError:
    return ShadowloopError(f"Cannot start a confined process: {cause}")
