"""The system calls that the filter knows, and how a paused one is read and resumed."""

import contextlib
import ctypes
import os
import struct
from pathlib import Path
from typing import Literal, NamedTuple

from .kernel import call

_RECEIVE = 0xC0502100
_SEND = 0xC0182101
_NOTIFICATION = struct.Struct("QIIiIQ6Q")
_CONTINUE = 1
_AT_CWD = -100
_MAX_PATH_BYTES = 4096
_MAX_ADDRESS_BYTES = 128


class PathArgument(NamedTuple):
    """The positions of the arguments that name one file.

    A path without `folder` is relative to the working directory.
    """

    path: int
    folder: int | None = None
    # When the call would have changed something, were the path writable.
    when: Literal["always", "present", "absent"] = "always"


class Syscall(NamedTuple):
    """A system call's numbers, and the files that it may change."""

    x86_64: int
    aarch64: int | None
    targets: tuple[PathArgument, ...] = ()
    open_flags: int | None = None
    """The position of the flags, in a call that opens a file."""


_EXISTING = (PathArgument(0, when="present"),)
_EXISTING_AT = (PathArgument(1, 0, "present"),)
_NEW = (PathArgument(0, when="absent"),)
_NEW_AT = (PathArgument(1, 0, "absent"),)
_RENAMED_AT = (*_EXISTING_AT, PathArgument(3, 2))

SYSCALLS = {
    "open": Syscall(2, None, (PathArgument(0),), open_flags=1),
    "openat": Syscall(257, 56, (PathArgument(1, 0),), open_flags=2),
    "openat2": Syscall(437, 437),
    "creat": Syscall(85, None, (PathArgument(0),)),
    "truncate": Syscall(76, 45, _EXISTING),
    "unlink": Syscall(87, None, _EXISTING),
    "unlinkat": Syscall(263, 35, _EXISTING_AT),
    "rmdir": Syscall(84, None, _EXISTING),
    "rename": Syscall(82, None, (*_EXISTING, PathArgument(1))),
    "renameat": Syscall(264, 38, _RENAMED_AT),
    "renameat2": Syscall(316, 276, _RENAMED_AT),
    "mkdir": Syscall(83, None, _NEW),
    "mkdirat": Syscall(258, 34, _NEW_AT),
    "mknod": Syscall(133, None, _NEW),
    "mknodat": Syscall(259, 33, _NEW_AT),
    "link": Syscall(86, None, (PathArgument(1, when="absent"),)),
    "linkat": Syscall(265, 37, (PathArgument(3, 2, "absent"),)),
    "symlink": Syscall(88, None, (PathArgument(1, when="absent"),)),
    "symlinkat": Syscall(266, 36, (PathArgument(2, 1, "absent"),)),
    "chmod": Syscall(90, None, _EXISTING),
    "fchmodat": Syscall(268, 53, _EXISTING_AT),
    "chown": Syscall(92, None, _EXISTING),
    "fchownat": Syscall(260, 54, _EXISTING_AT),
    "utimensat": Syscall(280, 88, _EXISTING_AT),
    "socket": Syscall(41, 198),
    "socketpair": Syscall(53, 199),
    "connect": Syscall(42, 203),
    "sendto": Syscall(44, 206),
    "sendmsg": Syscall(46, 211),
    "sendmmsg": Syscall(307, 269),
    "io_uring_setup": Syscall(425, 425),
    "add_key": Syscall(248, 217),
    "request_key": Syscall(249, 218),
    "keyctl": Syscall(250, 219),
    "seccomp": Syscall(317, 277),
}

# As seccomp names them.
ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}


def syscall_numbers() -> dict[str, int]:
    """Return the number of each known call that this machine has."""
    machine = os.uname().machine
    known = {name: getattr(syscall, machine) for name, syscall in SYSCALLS.items()}
    return {name: number for name, number in known.items() if number is not None}


class PausedSyscall(NamedTuple):
    """A system call that the filter has paused, with access to the memory of its caller."""

    notification_id: int
    thread: int
    number: int
    arguments: tuple[int, ...]

    def integer(self, position: int) -> int:
        return ctypes.c_int(self.arguments[position]).value

    def read(self, pointer: int, size: int) -> bytes:
        memory = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, pointer)
        finally:
            os.close(memory)

    def address(self, pointer: int, size: int) -> bytes:
        """Return the socket address at `pointer`, or nothing for a null pointer."""
        return self.read(pointer, min(size, _MAX_ADDRESS_BYTES)) if pointer else b""

    def text(self, position: int) -> str:
        """Return the string that an argument points to."""
        return os.fsdecode(self.read(self.arguments[position], _MAX_PATH_BYTES).partition(b"\0")[0])

    def absolute(self, path: str, folder_position: int | None = None) -> Path:
        """Return a path as the caller would resolve it, without following links."""
        if path.startswith("/"):
            return Path(path)
        folder = _AT_CWD if folder_position is None else self.integer(folder_position)
        link = "cwd" if folder == _AT_CWD else f"fd/{folder}"
        return Path(f"/proc/{self.thread}/{link}").readlink() / path

    def process(self) -> int:
        """Return the id of the calling thread's process."""
        status = Path(f"/proc/{self.thread}/status").read_bytes()
        return int(status.partition(b"\nTgid:")[2].split()[0])

    def is_by_command(self) -> bool:
        """Return whether the caller is the command itself, which is process 2 of its namespace."""
        status = Path(f"/proc/{self.thread}/status").read_bytes()
        return status.partition(b"\nNStgid:")[2].partition(b"\n")[0].split()[-1:] == [b"2"]


def receive(listener: int) -> PausedSyscall | None:
    """Return the next paused call, or None if its caller was killed or interrupted meanwhile."""
    buffer = ctypes.create_string_buffer(_NOTIFICATION.size)
    try:
        call("ioctl", listener, _RECEIVE, buffer, purpose="receive a system call")
    except (FileNotFoundError, InterruptedError):
        return None
    notification_id, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(buffer.raw)
    return PausedSyscall(notification_id, thread, number, tuple(arguments))


def finish(listener: int, paused: PausedSyscall, outcome: int | None) -> None:
    """Resume the caller. None runs the call; a number skips it, with that errno or with 0."""
    flags = _CONTINUE if outcome is None else 0
    response = struct.pack("QqiI", paused.notification_id, 0, -(outcome or 0), flags)
    with contextlib.suppress(FileNotFoundError):
        call("ioctl", listener, _SEND, response, purpose="resume a system call")
