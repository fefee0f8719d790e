"""Which processes are in the sandbox, and the calls that must keep to those."""

import contextlib
import errno
import os
import signal
from collections import defaultdict
from collections.abc import Iterator

from . import kernel
from .syscalls import PausedSyscall

# The position of the process's id in each call that acts on one.
_TARGET_POSITIONS = {
    **dict.fromkeys(("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo"), 0),
    **dict.fromkeys(("sched_setaffinity", "sched_setattr", "sched_setparam"), 0),
    **dict.fromkeys(("sched_setscheduler", "prlimit64", "migrate_pages", "move_pages"), 0),
    **dict.fromkeys(("process_vm_readv", "process_vm_writev", "pidfd_send_signal"), 0),
    **dict.fromkeys(("setpriority", "ioprio_set"), 1),
    "fcntl": 2,
}
# The first argument with which these act on one process, and not on a group or a user.
_ONE_PROCESS = {"setpriority": 0, "ioprio_set": 1}
PROCESS_CALLS = tuple(_TARGET_POSITIONS)

# The position of the flags in each call that finds or makes a System V object.
_IPC_FLAGS = {"shmget": 2, "semget": 2, "msgget": 1}
_IPC_USES = ("shmat", "shmctl", "semop", "semtimedop", "semctl", "msgsnd", "msgrcv", "msgctl")
IPC_CALLS = (*_IPC_FLAGS, *_IPC_USES)
_IPC_PRIVATE, _IPC_CREATE, _IPC_EXCLUSIVE, _IPC_REMOVE = 0, 0o1000, 0o2000, 0


def proc_field(file: str, name: str) -> str:
    """Return one field of a file such as "1/status" in /proc, or "" if it has none."""
    descriptor = os.open(f"/proc/{file}", os.O_RDONLY)
    try:
        text = os.read(descriptor, 4096).decode(errors="replace")
    finally:
        os.close(descriptor)
    return text.partition(f"\n{name}:")[2].partition("\n")[0].strip()


def process_of(thread: int) -> int:
    """Return the id of a thread's process."""
    return int(proc_field(f"{thread}/status", "Tgid"))


def descendants(ancestor: int) -> list[int]:
    children = defaultdict(list)
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, ValueError):
            children[int(proc_field(f"{name}/status", "PPid"))].append(int(name))
    found = children.pop(ancestor, [])
    for pid in found:
        found += children.pop(pid, [])
    return found


def kill_descendants() -> None:
    """End every descendant of this process, which must be a subreaper, and wait for them."""
    with contextlib.suppress(ChildProcessError):
        while True:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            for pid in descendants(os.getpid()):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            os.wait()


class Processes:
    """The processes in the sandbox. They are the descendants of the reaper."""

    def __init__(self, reaper: int, command: int) -> None:
        self._reaper = reaper
        self.command = command

    def __contains__(self, pid: int) -> bool:
        with contextlib.suppress(OSError, ValueError):
            while pid > 1:
                pid = int(proc_field(f"{pid}/status", "PPid"))
                if pid == self._reaper:
                    return True
        return False

    def open_files(self) -> Iterator[str]:
        """Yield what each of their descriptors refers to, as /proc names it."""
        for pid in descendants(self._reaper):
            with contextlib.suppress(OSError):
                for descriptor in os.listdir(f"/proc/{pid}/fd"):
                    with contextlib.suppress(OSError):
                        yield os.readlink(f"/proc/{pid}/fd/{descriptor}")

    def handle(self, call: PausedSyscall) -> None:
        """Let a call act on a process, unless that is outside."""
        target = call.integer(_TARGET_POSITIONS[call.name])
        if call.name == "pidfd_send_signal":
            target = int(proc_field(f"{call.thread}/fdinfo/{target}", "Pid") or -1)
        if call.name in _ONE_PROCESS and call.integer(0) != _ONE_PROCESS[call.name]:
            raise kernel.refusal(errno.EPERM)
        # Zero is the caller or its group. No group spans the sandbox's edge, as no session does.
        if target and not (target in self if target > 0 else self._has_group(-target)):
            raise kernel.refusal(errno.ESRCH)
        call.proceed()

    def _has_group(self, group: int) -> bool:
        for pid in descendants(self._reaper):
            with contextlib.suppress(ProcessLookupError):
                if os.getpgid(pid) == group:
                    return True
        return False


class SystemVObjects:
    """The sandbox's own System V shared memory, semaphores and queues.

    They are made without a key, so that no process outside finds one by its key, or the reverse.
    """

    def __init__(self) -> None:
        self._keys: dict[tuple[str, int], int] = {}  # By kind and id.

    def handle(self, call: PausedSyscall) -> None:
        kind = call.name[:3]
        if call.name in _IPC_FLAGS:
            call.succeed(self._get(call, kind, key=call.integer(0)))
        elif (kind, call.integer(0)) not in self._keys:
            raise kernel.refusal(errno.EINVAL)
        else:
            command = call.integer(2 if kind == "sem" else 1)
            if call.name.endswith("ctl") and command == _IPC_REMOVE:
                self._keys[kind, call.integer(0)] = _IPC_PRIVATE
            call.proceed()

    def remove_all(self) -> None:
        for kind, identifier in self._keys:
            with contextlib.suppress(OSError):
                kernel.call(f"{kind}ctl", identifier, 0, 0, 0, purpose="remove an object")

    def _get(self, call: PausedSyscall, kind: str, key: int) -> int:
        flags = call.integer(_IPC_FLAGS[call.name])
        if key != _IPC_PRIVATE:
            for (known_kind, identifier), known_key in self._keys.items():
                if (known_kind, known_key) == (kind, key):
                    if flags & _IPC_CREATE and flags & _IPC_EXCLUSIVE:
                        raise kernel.refusal(errno.EEXIST)
                    return identifier
            if not flags & _IPC_CREATE:
                raise kernel.refusal(errno.ENOENT)
        identifier = kernel.call(call.name, _IPC_PRIVATE, *call.arguments[1:3], purpose="make it")
        self._keys[kind, identifier] = key
        return identifier
