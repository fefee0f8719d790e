"""Building the confinement, in order.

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

from . import kernel, landlock, mounts, network, privileges, seccomp
from .protocol import Plan, message, tell
from .resolver import Resolver, system_files
from .watcher import Watcher

_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4


def main() -> NoReturn:
    plan = Plan.decode(sys.stdin.buffer.read())
    channel = socket.socket(fileno=plan.channel_fd)
    # Process 1 is deaf to those signals of its descendants that it has no handler for.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    _run_and_exit(lambda: _launch(plan, channel), channel)


def _run_and_exit(work: Callable[[], None], channel: socket.socket) -> NoReturn:
    try:
        work()
    except OSError as error:
        where = f": {error.filename}" if error.filename else ""
        tell(channel, "failed", f"{error.strerror or error}{where}")
    except Exception as error:  # noqa: BLE001 - the parent raises it
        tell(channel, "failed", repr(error))
    finally:
        os._exit(0)


def _launch(plan: Plan, channel: socket.socket) -> None:
    # The death signal would come when the parent's thread ends, and a fork of the parent would
    # hold the channel open. This follows the process itself.
    parent = kernel.open_process(plan.parent_pid)
    privileges.enter_namespaces()
    mounts.seal(plan.scratch, system_files(plan.allow))
    network.bring_up()
    resolver = Resolver()
    _hand_over_listeners(plan, channel, resolver)

    outside, inside = socket.socketpair()
    first = os.fork()
    if first == 0:
        outside.close()
        resolver.socket.close()
        _run_and_exit(lambda: _be_process_one(plan, channel, inside), channel)
    try:
        inside.close()
        _close_passed(plan)
        if announced := outside.recv(16):
            listener = kernel.borrow_descriptor(first, int(announced))
            outside.send(b"!")
            ends = parent, channel.fileno(), kernel.open_process(first)
            Watcher(plan, channel, resolver).watch(listener, until=ends)
    finally:
        os.kill(first, signal.SIGKILL)
        os.waitpid(first, 0)
        if _is_abandoned(parent, channel):
            # This empties it. The folder itself is a mount here, so a later worker deletes it.
            shutil.rmtree(plan.scratch, ignore_errors=True)


def _is_abandoned(parent: int, channel: socket.socket) -> bool:
    """Return whether the parent has died or let go, and so will not clean up."""
    waiting = select.poll()
    waiting.register(parent, select.POLLIN)
    waiting.register(channel, select.POLLHUP)
    return bool(waiting.poll(0))


def _hand_over_listeners(plan: Plan, channel: socket.socket, resolver: Resolver) -> None:
    for position, endpoint in enumerate(plan.allow):
        for listener in network.listen_for(endpoint, resolver):
            with listener:
                socket.send_fds(channel, [message("listener", str(position))], [listener.fileno()])


def _be_process_one(plan: Plan, channel: socket.socket, launcher: socket.socket) -> None:
    # The launcher must keep the /proc in which process ids are the ones that it is told.
    privileges.separate_mounts()
    mounts.show_own_processes()
    privileges.drop_capabilities()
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
    tell(channel, "started")
    while True:
        pid, status = os.wait()
        if pid == command.pid:
            tell(channel, "exited", str(os.waitstatus_to_exitcode(status)))
            return


def _close_passed(plan: Plan) -> None:
    """So that the far end sees them close when the command closes them."""
    for descriptor in plan.pass_fds:
        os.close(descriptor)
