"""The system calls that the filter knows, and how a paused one is read and answered."""

import contextlib
import ctypes
import errno
import functools
import os
import struct
from typing import NamedTuple

from . import kernel

# As seccomp names them.
ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}

# Each call's number on those architectures, in their order.
_NUMBERS = {
    "open": (2, None),
    "openat": (257, 56),
    "openat2": (437, 437),
    "creat": (85, None),
    "truncate": (76, 45),
    "unlink": (87, None),
    "unlinkat": (263, 35),
    "rmdir": (84, None),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "mkdir": (83, None),
    "mkdirat": (258, 34),
    "mknod": (133, None),
    "mknodat": (259, 33),
    "link": (86, None),
    "linkat": (265, 37),
    "symlink": (88, None),
    "symlinkat": (266, 36),
    "chmod": (90, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "chown": (92, None),
    "lchown": (94, None),
    "fchown": (93, 55),
    "fchownat": (260, 54),
    "utime": (132, None),
    "utimes": (235, None),
    "futimesat": (261, None),
    "utimensat": (280, 88),
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
    "removexattr": (197, 14),
    "lremovexattr": (198, 15),
    "fremovexattr": (199, 16),
    "socket": (41, 198),
    "socketpair": (53, 199),
    "bind": (49, 200),
    "listen": (50, 201),
    "connect": (42, 203),
    "getsockname": (51, 204),
    "getpeername": (52, 205),
    "sendto": (44, 206),
    "sendmsg": (46, 211),
    "sendmmsg": (307, 269),
    "recvfrom": (45, 207),
    "recvmsg": (47, 212),
    "kill": (62, 129),
    "tkill": (200, 130),
    "tgkill": (234, 131),
    "rt_sigqueueinfo": (129, 138),
    "rt_tgsigqueueinfo": (297, 240),
    "pidfd_send_signal": (424, 424),
    "prlimit64": (302, 261),
    "setpriority": (141, 140),
    "ioprio_set": (251, 30),
    "sched_setaffinity": (203, 122),
    "sched_setattr": (314, 274),
    "sched_setparam": (142, 118),
    "sched_setscheduler": (144, 119),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    "migrate_pages": (256, 238),
    "move_pages": (279, 239),
    "shmget": (29, 194),
    "shmat": (30, 196),
    "shmctl": (31, 195),
    "semget": (64, 190),
    "semop": (65, 193),
    "semtimedop": (220, 192),
    "semctl": (66, 191),
    "msgget": (68, 186),
    "msgsnd": (69, 189),
    "msgrcv": (70, 188),
    "msgctl": (71, 187),
    "ioctl": (16, 29),
    "fcntl": (72, 25),
    "prctl": (157, 167),
    "clone": (56, 220),
    "clone3": (435, 435),
    "unshare": (272, 97),
    "setns": (308, 268),
    "ptrace": (101, 117),
    "pidfd_getfd": (438, 438),
    "process_madvise": (440, 440),
    "perf_event_open": (298, 241),
    "bpf": (321, 280),
    "mq_open": (240, 180),
    "mq_unlink": (241, 181),
    "io_uring_setup": (425, 425),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "seccomp": (317, 277),
    "memfd_create": (319, 279),
}

_RECEIVE = 0xC0502100
_SEND = 0xC0182101
_ADD_DESCRIPTOR = 0x40182103
_SET_FLAGS = 0x40082104
_NOTIFICATION = struct.Struct("QIIiIQ6Q")
_CONTINUE = 1
_SWITCH_DIRECTLY = 1
_MAX_PATH_BYTES = 4096


@functools.cache
def syscall_numbers() -> dict[str, int]:
    """Return the number of each known call that this machine has."""
    column = list(ARCHITECTURES).index(os.uname().machine)
    return {name: number for name, row in _NUMBERS.items() if (number := row[column]) is not None}


class PausedSyscall(NamedTuple):
    """A system call that the filter has paused, with access to the memory of its caller.

    Each way to answer it raises `FileNotFoundError` if the caller was killed or interrupted.
    """

    listener: int
    notification_id: int
    thread: int
    name: str
    arguments: tuple[int, ...]

    def integer(self, position: int) -> int:
        return ctypes.c_int(self.arguments[position]).value

    def read(self, pointer: int, size: int) -> bytes:
        memory = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, pointer)
        finally:
            os.close(memory)

    def write(self, pointer: int, data: bytes) -> None:
        source = ctypes.create_string_buffer(data)
        spans = [struct.pack("PN", at, len(data)) for at in (ctypes.addressof(source), pointer)]
        try:
            kernel.call(
                "process_vm_writev", self.thread, spans[0], 1, spans[1], 1, 0, purpose="answer"
            )
        except PermissionError:
            # Older container profiles forbid that call, as some hardened kernels do this file.
            with open(f"/proc/{self.thread}/mem", "r+b", buffering=0) as memory:
                os.pwrite(memory.fileno(), data, pointer)

    def unpack(self, layout: str, pointer: int) -> tuple[int, ...]:
        """Return the fields of the structure at `pointer`."""
        return struct.unpack(layout, self.read(pointer, struct.calcsize(layout)))

    def text(self, position: int) -> str:
        """Return the string that an argument points to."""
        text, end, _ = self.read(self.arguments[position], _MAX_PATH_BYTES).partition(b"\0")
        if not end:
            raise kernel.refusal(errno.ENAMETOOLONG)
        return os.fsdecode(text)

    def proceed(self) -> None:
        """Let the kernel run the call."""
        self._answer(0, 0, _CONTINUE)

    def succeed(self, result: int = 0) -> None:
        """Skip the call, and give it this result."""
        self._answer(result, 0, 0)

    def fail(self, error: OSError) -> None:
        """Skip the call, and give it this error. The caller need not be there any more."""
        with contextlib.suppress(FileNotFoundError):
            self._answer(0, -(error.errno or errno.EACCES), 0)

    def add_descriptor(self, descriptor: int, flags: int) -> int:
        """Give the caller a copy of a descriptor, and return its number. It heeds `O_CLOEXEC`."""
        request = struct.pack("QIIII", self.notification_id, 0, descriptor, 0, flags & os.O_CLOEXEC)
        return kernel.call("ioctl", self.listener, _ADD_DESCRIPTOR, request, purpose="open a file")

    def _answer(self, result: int, error: int, flags: int) -> None:
        response = struct.pack("QqiI", self.notification_id, result, error, flags)
        kernel.call("ioctl", self.listener, _SEND, response, purpose="resume a system call")


class Listener:
    """The descriptor on which the filter reports the calls that it has paused."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._names = {number: name for name, number in syscall_numbers().items()}
        # From Linux 6.6, the caller and the watcher can take turns on one processor.
        with contextlib.suppress(OSError):
            kernel.call("ioctl", descriptor, _SET_FLAGS, _SWITCH_DIRECTLY, purpose="wake sooner")

    def receive(self) -> PausedSyscall | None:
        """Return the next paused call, or None if its caller was killed or interrupted."""
        buffer = ctypes.create_string_buffer(_NOTIFICATION.size)
        try:
            kernel.call("ioctl", self.descriptor, _RECEIVE, buffer, purpose="receive a system call")
        except (FileNotFoundError, InterruptedError):
            return None
        notification_id, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(buffer.raw)
        name = self._names[number]
        return PausedSyscall(self.descriptor, notification_id, thread, name, tuple(arguments))
