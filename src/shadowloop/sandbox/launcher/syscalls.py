"""The system calls that the filter knows, and which of their arguments name a file."""

import os
from typing import Literal, NamedTuple


class Target(NamedTuple):
    """Argument positions. A path without `folder` is relative to the working directory."""

    path: int
    folder: int | None = None
    # When the call would have changed something, were the path writable.
    when: Literal["always", "present", "absent"] = "always"


class Syscall(NamedTuple):
    x86_64: int
    aarch64: int | None
    targets: tuple[Target, ...] = ()
    open_flags: int | None = None


_EXISTING = (Target(0, when="present"),)
_EXISTING_AT = (Target(1, 0, "present"),)
_NEW = (Target(0, when="absent"),)
_NEW_AT = (Target(1, 0, "absent"),)
_RENAMED_AT = (*_EXISTING_AT, Target(3, 2))

SYSCALLS = {
    "open": Syscall(2, None, (Target(0),), open_flags=1),
    "openat": Syscall(257, 56, (Target(1, 0),), open_flags=2),
    "openat2": Syscall(437, 437),
    "creat": Syscall(85, None, (Target(0),)),
    "truncate": Syscall(76, 45, _EXISTING),
    "unlink": Syscall(87, None, _EXISTING),
    "unlinkat": Syscall(263, 35, _EXISTING_AT),
    "rmdir": Syscall(84, None, _EXISTING),
    "rename": Syscall(82, None, (*_EXISTING, Target(1))),
    "renameat": Syscall(264, 38, _RENAMED_AT),
    "renameat2": Syscall(316, 276, _RENAMED_AT),
    "mkdir": Syscall(83, None, _NEW),
    "mkdirat": Syscall(258, 34, _NEW_AT),
    "mknod": Syscall(133, None, _NEW),
    "mknodat": Syscall(259, 33, _NEW_AT),
    "link": Syscall(86, None, (Target(1, when="absent"),)),
    "linkat": Syscall(265, 37, (Target(3, 2, "absent"),)),
    "symlink": Syscall(88, None, (Target(1, when="absent"),)),
    "symlinkat": Syscall(266, 36, (Target(2, 1, "absent"),)),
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


def numbers() -> dict[str, int]:
    """Those calls that this machine has."""
    machine = os.uname().machine
    known = {name: getattr(syscall, machine) for name, syscall in SYSCALLS.items()}
    return {name: number for name, number in known.items() if number is not None}
