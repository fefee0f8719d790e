"""What the parent and the launcher tell each other."""

import json
import socket
from typing import Literal, NamedTuple

Rule = Literal["blocked_connection", "blocked_write"]
Kind = Literal["listener", "started", "failed", "exited"] | Rule

LONGEST_TEXT = 1000
# JSON spends up to twelve bytes on a character.
LARGEST_MESSAGE = 16 * LONGEST_TEXT


class Endpoint(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Plan(NamedTuple):
    """Given on the launcher's standard input, since anyone can read a command line."""

    command: list[str]
    allow: list[Endpoint]
    environment: dict[str, str]
    scratch: str
    cwd: str
    pass_fds: list[int]
    channel_fd: int
    parent_pid: int
    landlock_version: int
    subprocesses_connect: bool

    def encode(self) -> bytes:
        return json.dumps(self).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Plan":
        plan = cls(*json.loads(data))
        return plan._replace(allow=[Endpoint(*pair) for pair in plan.allow])


def message(kind: Kind, text: str = "") -> bytes:
    return json.dumps([kind, text[:LONGEST_TEXT]]).encode()


def tell(channel: socket.socket, kind: Kind, text: str = "") -> None:
    channel.send(message(kind, text))
