"""The sandbox's view of the files: the machine's own, and read-only except for scratch."""

import contextlib
import os
import struct
from collections.abc import Mapping
from pathlib import Path

from .kernel import MOUNT_SETATTR, call

SHARED_MEMORY = "/dev/shm"
DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")

# mount and mount_setattr agree on the first four.
_READ_ONLY = 0x1
_NO_SETUID = 0x2
_NO_DEVICES = 0x4
_NO_PROGRAMS = 0x8
_BIND = 0x1000
_RECURSIVE = 0x4000
_PRIVATE = 0x40000
_AT_CWD = -100
_AT_RECURSIVE = 0x8000


def writable_folders(scratch: str) -> list[str]:
    """Return the folders in which the command may write."""
    return [folder for folder in (scratch, SHARED_MEMORY) if Path(folder).is_dir()]


def make_read_only(scratch: str, replacements: Mapping[str, str]) -> None:
    """Make all but the writable folders read-only. `replacements` gives some files another text."""
    # Otherwise a disk that the machine mounts later would appear here, writable.
    _mount("none", "/", _PRIVATE | _RECURSIVE)
    _replace_files(replacements, staging=scratch)
    _mount_writable_folders(scratch)
    devices = [device for device in DEVICES if Path(device).exists()]
    for device in devices:
        _mount(device, device, _BIND)

    # A read-only mount does not stop writes to a device, such as a disk.
    _change("/", add=_READ_ONLY | _NO_SETUID | _NO_DEVICES, flags=_AT_RECURSIVE)
    for folder in writable_folders(scratch):
        _change(folder, remove=_READ_ONLY)
    for device in devices:
        _change(device, remove=_NO_DEVICES)


def mount_proc() -> None:
    """Mount a /proc that lists only the sandbox's processes, if the kernel allows that."""
    # The kernel refuses where a container masks parts of /proc. Other processes are then listed,
    # but the user namespace still keeps their environment, memory and descriptors closed.
    with contextlib.suppress(PermissionError):
        _mount("proc", "/proc", _READ_ONLY | _NO_SETUID | _NO_DEVICES | _NO_PROGRAMS, kind=b"proc")


def _replace_files(replacements: Mapping[str, str], staging: str) -> None:
    _mount("tmpfs", staging, 0, kind=b"tmpfs")
    for target, text in replacements.items():
        if Path(target).exists():
            source = Path(staging, Path(target).name)
            source.write_text(text)
            _mount(str(source), target, _BIND)
    call("umount", os.fsencode(staging), purpose=f"uncover {staging}")


def _mount_writable_folders(scratch: str) -> None:
    # Held open because scratch may lie in the shared memory that is about to be covered.
    descriptor = os.open(scratch, os.O_PATH)
    if Path(SHARED_MEMORY).is_dir():
        _mount("tmpfs", SHARED_MEMORY, 0, kind=b"tmpfs")
    Path(scratch).mkdir(parents=True, exist_ok=True)
    _mount(f"/proc/self/fd/{descriptor}", scratch, _BIND | _RECURSIVE)
    os.close(descriptor)


def _mount(source: str, target: str, flags: int, kind: bytes | None = None) -> None:
    paths = os.fsencode(source), os.fsencode(target)
    call("mount", *paths, kind, flags, None, purpose=f"mount {target}")


def _change(target: str, *, add: int = 0, remove: int = 0, flags: int = 0) -> None:
    change = struct.pack("QQQQ", add, remove, 0, 0)
    arguments = _AT_CWD, os.fsencode(target), flags, change, len(change)
    call("syscall", MOUNT_SETATTR, *arguments, purpose=f"set what is writable in {target}")
