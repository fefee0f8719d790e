"""The steps that build the sandbox, in order.

    parent ── launcher ── reaper ── the command and its descendants

Only the command is filtered, and the launcher watches it. The launcher and the reaper both adopt
orphans, and either one kills them all when the other ends, however that happens.
"""

import contextlib
import os
import resource
import select
import shutil
import signal
import socket
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from . import kernel, landlock, seccomp
from .paths import DEVICES, private_folder
from .processes import Processes, SystemVObjects, kill_descendants
from .protocol import MAX_TEXT_LENGTH, LaunchPlan, send_message
from .syscalls import Listener
from .watcher import WATCHED_CALLS, Watcher

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_WRITABLE_FILES = (*DEVICES, "/proc/self/fd/1")
_REAPER_SIGNALS = (signal.SIGCHLD, signal.SIGTERM)


def main() -> NoReturn:
    """Read the plan from standard input, run its command in a sandbox, and exit."""
    plan = LaunchPlan.decode(sys.stdin.buffer.read())
    channel = socket.socket(fileno=plan.channel_fd)
    channel.set_inheritable(False)
    _run_and_exit(lambda: _launch(plan, channel), channel)


def _run_and_exit(work: Callable[[], None], channel: socket.socket) -> NoReturn:
    try:
        work()
    except OSError as error:
        where = f": {error.filename}" if error.filename else ""
        send_message(channel, "failed", f"{error.strerror or error}{where}")
    except Exception as error:  # noqa: BLE001 - the parent raises it
        send_message(channel, "failed", repr(error))
    finally:
        os._exit(0)


def _launch(plan: LaunchPlan, channel: socket.socket) -> None:
    """Start the reaper, and watch the command until the reaper or the parent ends."""
    # The death signal would come when the parent's thread ends, and a fork of the parent would
    # hold the channel open. This follows the process itself.
    parent, launcher = kernel.open_process(plan.parent_pid), os.getpid()
    if plan.tracing_needs_capability:
        kernel.gain_right_to_trace()
    # The watcher acts for the command, so it must have no more rights over files or sockets.
    kernel.drop_capabilities(keep_tracing=plan.tracing_needs_capability)
    landlock.restrict_watcher(plan.landlock_version, plan.scratch, _WRITABLE_FILES)
    kernel.prctl(_PR_SET_CHILD_SUBREAPER, 1, purpose="adopt orphans")
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # An ignored one would hide the exit status.

    outside, inside = socket.socketpair()
    reaper = os.fork()
    if reaper == 0:
        outside.close()
        _run_and_exit(lambda: _reap(plan, channel, inside, launcher, parent), channel)
    ipc = SystemVObjects()
    try:
        inside.close()
        _close_passed(plan)
        # The watcher holds sockets for all of the command's processes.
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        with contextlib.suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        command, listeners, _, _ = socket.recv_fds(outside, 16, 1)
        if not listeners:
            os.waitpid(reaper, 0)  # It reports why.
            return
        os.close(os.open(f"/proc/{int(command)}/mem", os.O_RDONLY))  # Yama may forbid this.
        watcher = Watcher(plan, channel, Processes(reaper, int(command)), ipc)
        end_signals = parent, channel.fileno(), kernel.open_process(reaper)
        outside.send(b"!")
        watcher.watch(Listener(listeners[0]), until=end_signals)
    finally:
        _clean_up(plan, parent, channel)
        ipc.remove_all()


def _reap(
    plan: LaunchPlan, channel: socket.socket, watcher: socket.socket, launcher: int, parent: int
) -> None:
    """Start the command and report its exit status. Stop it if the launcher ends first."""
    os.setsid()  # A signal to the launcher's group must leave one of the two.
    signal.pthread_sigmask(signal.SIG_BLOCK, _REAPER_SIGNALS)
    kernel.prctl(_PR_SET_CHILD_SUBREAPER, 1, purpose="adopt orphans")
    kernel.prctl(_PR_SET_PDEATHSIG, signal.SIGTERM, purpose="follow the launcher")
    if os.getppid() != launcher:
        return
    failures, failure_writer = socket.socketpair()
    command = os.fork()
    if command == 0:
        _run_and_exit(lambda: _become_command(plan, watcher), failure_writer)
    try:
        watcher.close()
        failure_writer.close()
        _close_passed(plan)
        if failure := failures.recv(16 * MAX_TEXT_LENGTH):
            channel.send(failure)
            return
        send_message(channel, "started")
        while signal.sigwait(_REAPER_SIGNALS) == signal.SIGCHLD:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == command:
                    send_message(channel, "exited", str(os.waitstatus_to_exitcode(ended[1])))
                    return
    finally:
        _clean_up(plan, parent, channel)


def _become_command(plan: LaunchPlan, watcher: socket.socket) -> None:
    """Confine this process, and replace it with the command."""
    os.setsid()  # A signal to the command's own group must stay inside.
    kernel.drop_capabilities()
    os.chdir(plan.cwd)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core dump would be written outside.
    kernel.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, purpose="follow the reaper")
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)

    # The filter would pause the call that sends its own listener. An earlier thread is free of it.
    listeners: list[int] = []
    is_installed = threading.Event()

    def send_listener() -> None:
        is_installed.wait()
        socket.send_fds(watcher, [b"%d" % os.getpid()], listeners)

    threading.Thread(target=send_listener, daemon=True).start()
    landlock.restrict_command(plan.landlock_version, plan.scratch, _WRITABLE_FILES)
    listeners.append(seccomp.install(WATCHED_CALLS))
    is_installed.set()
    if not watcher.recv(1):
        raise ConnectionError("the watcher did not start")
    os.close(listeners[0])
    os.execvpe(plan.command[0], plan.command, plan.environment)


def _clean_up(plan: LaunchPlan, parent: int, channel: socket.socket) -> None:
    """Kill what is left in the sandbox. Empty scratch if the parent will not."""
    kill_descendants()
    shutil.rmtree(private_folder(plan.scratch), ignore_errors=True)
    poller = select.poll()
    poller.register(parent, select.POLLIN)
    poller.register(channel, select.POLLHUP)
    if poller.poll(0):
        for entry in os.scandir(plan.scratch):
            shutil.rmtree(entry, ignore_errors=True)
            with contextlib.suppress(OSError):
                os.unlink(entry)


def _close_passed(plan: LaunchPlan) -> None:
    """Close this process's copies, so that the far end notices when the command closes its own."""
    for descriptor in plan.pass_fds:
        os.close(descriptor)
