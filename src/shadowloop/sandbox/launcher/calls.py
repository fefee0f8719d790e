"""A system call that the filter has paused: reading it, and letting it end."""

import contextlib
import ctypes
import os
import struct
from pathlib import Path
from typing import NamedTuple

from .kernel import call

_RECEIVE = 0xC0502100
_SEND = 0xC0182101
_NOTIFICATION = struct.Struct("QIIiIQ6Q")
_CONTINUE = 1
_AT_CWD = -100
_LONGEST_PATH = 4096
_LONGEST_ADDRESS = 128


class PausedSyscall(NamedTuple):
    ticket: int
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
        return self.read(pointer, min(size, _LONGEST_ADDRESS)) if pointer else b""

    def text(self, position: int) -> str:
        return os.fsdecode(self.read(self.arguments[position], _LONGEST_PATH).partition(b"\0")[0])

    def absolute(self, path: str, folder_position: int | None = None) -> Path:
        if path.startswith("/"):
            return Path(path)
        folder = _AT_CWD if folder_position is None else self.integer(folder_position)
        link = "cwd" if folder == _AT_CWD else f"fd/{folder}"
        return Path(f"/proc/{self.thread}/{link}").readlink() / path

    def process(self) -> int:
        status = Path(f"/proc/{self.thread}/status").read_bytes()
        return int(status.partition(b"\nTgid:")[2].split()[0])

    def is_by_command(self) -> bool:
        """Return whether the caller is the command itself, which is process 2 of its namespace."""
        status = Path(f"/proc/{self.thread}/status").read_bytes()
        return status.partition(b"\nNStgid:")[2].partition(b"\n")[0].split()[-1:] == [b"2"]


def receive(listener: int) -> PausedSyscall | None:
    """None if the caller was killed or interrupted meanwhile."""
    buffer = ctypes.create_string_buffer(_NOTIFICATION.size)
    try:
        call("ioctl", listener, _RECEIVE, buffer, purpose="receive a system call")
    except (FileNotFoundError, InterruptedError):
        return None
    ticket, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(buffer.raw)
    return PausedSyscall(ticket, thread, number, tuple(arguments))


def finish(listener: int, paused: PausedSyscall, outcome: int | None) -> None:
    """None lets the kernel run the call. Otherwise it ends unrun, with that errno or with 0."""
    flags = _CONTINUE if outcome is None else 0
    response = struct.pack("QqiI", paused.ticket, 0, -(outcome or 0), flags)
    with contextlib.suppress(FileNotFoundError):
        call("ioctl", listener, _SEND, response, purpose="resume a system call")
