"""The messages between the parent and the launcher."""

import json
import os
import socket
from typing import Literal, NamedTuple

Rule = Literal["blocked_connection", "blocked_write"]
MessageKind = Literal["connection", "started", "failed", "exited"] | Rule

MAX_TEXT_LENGTH = 1000
# JSON spends up to twelve bytes on a character.
MAX_MESSAGE_BYTES = 16 * MAX_TEXT_LENGTH


class Endpoint(NamedTuple):
    """A host and a port."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class LaunchPlan(NamedTuple):
    """What the launcher is to run, and within which limits.

    It is given on standard input, since anyone can read a command line.
    """

    command: list[str]
    allow: list[Endpoint]
    environment: dict[str, str]
    scratch: str
    """The only folder in which the command may write."""

    cwd: str
    pass_fds: list[int]
    channel_fd: int
    """The socket on which the launcher reports to the parent."""

    parent_pid: int
    landlock_version: int
    tracing_needs_capability: bool
    """Whether Yama keeps an ordinary process from reading its descendants' memory."""

    subprocesses_connect: bool
    """Whether the command's own subprocesses may reach `allow` too."""

    def encode(self) -> bytes:
        return json.dumps(self).encode()

    @classmethod
    def decode(cls, data: bytes) -> "LaunchPlan":
        plan = cls(*json.loads(data))
        return plan._replace(allow=[Endpoint(*pair) for pair in plan.allow])


def encode_message(kind: MessageKind, text: str = "") -> bytes:
    # A file's name need not be UTF-8, but a finding must be.
    text = os.fsencode(text).decode(errors="backslashreplace")
    return json.dumps([kind, text[:MAX_TEXT_LENGTH]]).encode()


def send_message(channel: socket.socket, kind: MessageKind, text: str = "") -> None:
    channel.send(encode_message(kind, text))
