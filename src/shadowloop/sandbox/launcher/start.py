"""The steps that build the sandbox, in order.

    parent ── launcher ── process 1 ── the command and its descendants

The launcher stays outside the PID namespace and the filter, to watch. Process 1 is inside both:
when it ends, the kernel kills everything else in there.
"""

import os
import select
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import NoReturn

from . import kernel, landlock, mounts, network, seccomp
from .network import Resolver, system_files
from .protocol import LaunchPlan, encode_message, send_message
from .watcher import Watcher

_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4


def main() -> NoReturn:
    """Read the plan from standard input, run its command in a sandbox, and exit."""
    plan = LaunchPlan.decode(sys.stdin.buffer.read())
    channel = socket.socket(fileno=plan.channel_fd)
    # The kernel drops a descendant's signal to process 1 only if that has no handler for it.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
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
    """Set up the namespaces, start process 1, and watch it until it or the parent ends."""
    # The death signal would come when the parent's thread ends, and a fork of the parent would
    # hold the channel open. This follows the process itself.
    parent = kernel.open_process(plan.parent_pid)
    kernel.enter_namespaces()
    mounts.make_read_only(plan.scratch, system_files(plan.allow))
    network.bring_up()
    resolver = Resolver()
    _send_listeners(plan, channel, resolver)

    outside, inside = socket.socketpair()
    init_pid = os.fork()
    if init_pid == 0:
        outside.close()
        resolver.socket.close()
        _run_and_exit(lambda: _run_init(plan, channel, inside), channel)
    try:
        inside.close()
        _close_passed(plan)
        if listener_number := outside.recv(16):
            listener = kernel.duplicate_descriptor(init_pid, int(listener_number))
            outside.send(b"!")
            end_signals = parent, channel.fileno(), kernel.open_process(init_pid)
            Watcher(plan, channel, resolver).watch(listener, until=end_signals)
    finally:
        os.kill(init_pid, signal.SIGKILL)
        os.waitpid(init_pid, 0)
        if _is_abandoned(parent, channel):
            # This empties it. The folder itself is a mount here, so a later worker deletes it.
            shutil.rmtree(plan.scratch, ignore_errors=True)


def _is_abandoned(parent: int, channel: socket.socket) -> bool:
    """Return whether the parent has died or let go, and so will not clean up."""
    poller = select.poll()
    poller.register(parent, select.POLLIN)
    poller.register(channel, select.POLLHUP)
    return bool(poller.poll(0))


def _send_listeners(plan: LaunchPlan, channel: socket.socket, resolver: Resolver) -> None:
    """Send the parent a listening socket for each allowed endpoint, for it to forward."""
    for position, endpoint in enumerate(plan.allow):
        for listener in network.listen_for(endpoint, resolver):
            with listener:
                socket.send_fds(
                    channel, [encode_message("listener", str(position))], [listener.fileno()]
                )


def _run_init(plan: LaunchPlan, channel: socket.socket, launcher: socket.socket) -> None:
    """Act as process 1: give up all privileges, run the command, and report its exit status."""
    # The launcher must keep the /proc in which process ids are the ones that it is told.
    kernel.separate_mounts()
    mounts.mount_proc()
    kernel.drop_capabilities()
    folders = mounts.writable_folders(plan.scratch)
    landlock.restrict(plan.landlock_version, folders, [*mounts.DEVICES, "/proc/self/fd/1"])
    kernel.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, purpose="follow the launcher")

    listener = seccomp.install(unix_datagrams=plan.landlock_version >= landlock.COVERS_UNIX_SOCKETS)
    # Sending the descriptor itself takes sendmsg, which the filter would pause for ever.
    launcher.send(str(listener).encode())
    if not launcher.recv(1):
        return
    os.close(listener)

    command = subprocess.Popen(
        plan.command,
        env=plan.environment,
        cwd=plan.cwd,
        stdin=os.open(os.devnull, os.O_RDONLY),
        pass_fds=plan.pass_fds,
        # A signal to the command's own process group must not reach the launcher.
        start_new_session=True,
    )
    kernel.prctl(_PR_SET_DUMPABLE, 0, purpose="hide the channel from the command")
    _close_passed(plan)
    send_message(channel, "started")
    while True:
        pid, status = os.wait()
        if pid == command.pid:
            send_message(channel, "exited", str(os.waitstatus_to_exitcode(status)))
            return


def _close_passed(plan: LaunchPlan) -> None:
    """Close this process's copies, so that the far end notices when the command closes its own."""
    for descriptor in plan.pass_fds:
        os.close(descriptor)
