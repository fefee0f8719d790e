"""The sandbox's view of the files: what a path in a paused call really names."""

import contextlib
import errno
import os
import re

from . import kernel
from .processes import Processes, process_of
from .syscalls import PausedSyscall

AT_CWD = -100
SHARED_MEMORY = "/dev/shm"
DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")

_MAX_LINKS = 40
_DESCRIPTOR = re.compile(r"/proc/\d+(/task/\d+)?/fd/\d+")
# Programs read these to list processes or to detect a container. They hold no secrets.
_PUBLIC_ENTRIES = ("", "stat", "statm", "status", "comm", "cgroup", "cpuset", "sched", "mountinfo")


def is_within(path: str, *folders: str) -> bool:
    """Return whether the path is one of the folders or lies below one."""
    return any(f"{path}/".startswith(f"{folder}/") for folder in folders)


def private_folder(scratch: str) -> str:
    """Return the folder that stands in for /dev/shm, and for the names of abstract sockets."""
    return f"{scratch}/.shared-memory"


class Paths:
    """Resolves paths as their caller sees them, and says which may be written."""

    def __init__(self, scratch: str, processes: Processes) -> None:
        self.private = private_folder(scratch)
        self.scratch = scratch
        self._processes = processes

    def is_writable(self, real_path: str) -> bool:
        """Return whether a resolved path is in scratch, or is a descriptor without a name."""
        return is_within(real_path, self.scratch) or _is_nameless(real_path)

    def absolute(self, call: PausedSyscall, path: str, folder: int = AT_CWD) -> str:
        """Return a path from the root, without following links. "" means the folder itself."""
        if path.startswith("/"):
            return path
        link = f"/proc/{call.thread}/" + ("cwd" if folder == AT_CWD else f"fd/{folder}")
        return os.path.join(os.readlink(link), path) if path else link

    def resolve(self, call: PausedSyscall, path: str, *, follow: bool = True) -> str:
        """Return an absolute path without links. Without `follow`, its last part may be one.

        Raises `PermissionError` if it leads into a process outside the sandbox, as the kernel does
        for another user's.
        """
        real, rest, links = "", path.split("/")[::-1], 0
        while rest:
            part = rest.pop()
            if part in ("", "."):
                continue
            if part == "..":
                real = real.rpartition("/")[0]
                continue
            step = f"{real}/{part}"
            is_outsider = real == "/proc" and part.isdecimal() and int(part) not in self._processes
            if is_outsider and "/".join(rest) not in _PUBLIC_ENTRIES:
                raise kernel.refusal(errno.EACCES if os.path.exists(step) else errno.ENOENT)
            target = self._link_target(call, step, rest) if rest or follow else None
            if target is None:
                real = step
                continue
            if (links := links + 1) > _MAX_LINKS:
                raise kernel.refusal(errno.ELOOP)
            rest += target.split("/")[::-1]
            if target.startswith("/"):
                real = ""
        return real or "/"

    def make_private_folder(self) -> str:
        """Return the private folder, which is made on first use."""
        # Scratch may lie in the shared memory, and its parents must then seem to be there.
        is_inside = is_within(self.scratch, SHARED_MEMORY)
        parents = os.path.dirname(self.scratch)[len(SHARED_MEMORY) :] if is_inside else ""
        os.makedirs(self.private + parents, 0o700, exist_ok=True)
        return self.private

    def _link_target(self, call: PausedSyscall, path: str, rest: list[str]) -> str | None:
        if path == "/proc/self":
            return str(process_of(call.thread))
        if path == "/proc/thread-self":
            return f"{process_of(call.thread)}/task/{call.thread}"
        if path == SHARED_MEMORY:
            whole = os.path.normpath("/".join([path, *reversed(rest)]))
            return None if is_within(whole, self.scratch) else self.make_private_folder()
        with contextlib.suppress(OSError):
            return None if _is_nameless(path) else os.readlink(path)
        return None


def _is_nameless(path: str) -> bool:
    """Return whether the path is a descriptor in /proc for a pipe, a deleted file or the like."""
    if not _DESCRIPTOR.fullmatch(path):
        return False
    return not os.readlink(path).startswith("/") or os.stat(path).st_nlink == 0
