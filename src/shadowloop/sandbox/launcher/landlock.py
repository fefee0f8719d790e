"""Landlock rules, with which the kernel itself backs up the watcher's decisions where it can."""

import contextlib
import os
import struct
from collections.abc import Sequence

from .kernel import call

_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446
_ASK_VERSION = 1
_PATH_BENEATH = 1

_WRITE_FILE = 1 << 1
_REMOVE_AND_MAKE = 0x1FF0
_MOVE_BETWEEN_FOLDERS = 1 << 13
_TRUNCATE = 1 << 14
_CONTROL_DEVICE = 1 << 15
_REACH_UNIX_SOCKET = 1 << 16
_BIND_AND_CONNECT_TCP = 0b11
_ABSTRACT_SOCKETS_AND_SIGNALS = 0b11

# The rights over files that each version added.
_FILE_RIGHTS = {
    1: _WRITE_FILE | _REMOVE_AND_MAKE,
    2: _MOVE_BETWEEN_FOLDERS,
    3: _TRUNCATE,
    5: _CONTROL_DEVICE,
    9: _REACH_UNIX_SOCKET,
}


def version() -> int:
    """Return the kernel's version of Landlock, or 0 if it has none."""
    try:
        return call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION, purpose="find Landlock")
    except OSError:
        return 0


def restrict_watcher(version: int, scratch: str, files: Sequence[str]) -> None:
    """Let this process write only in scratch, to `files`, and to its descendants' memory."""
    # Version 1 forbids every rename between folders, which the watcher does for the command.
    if version >= 2:
        _restrict(version, scratch, [*files, "/proc"], network=0, scopes=0)


def restrict_command(version: int, scratch: str, files: Sequence[str]) -> None:
    """Let this process write only in scratch and to `files`, and reach no socket or process."""
    if version >= 1:
        network = _BIND_AND_CONNECT_TCP if version >= 4 else 0
        scopes = _ABSTRACT_SOCKETS_AND_SIGNALS if version >= 6 else 0
        _restrict(version, scratch, files, network=network, scopes=scopes)


def _restrict(
    version: int, scratch: str, files: Sequence[str], *, network: int, scopes: int
) -> None:
    rights = sum(added for since, added in _FILE_RIGHTS.items() if since <= version)
    # An older kernel accepts the fields that it does not know, if they are zero.
    handled = struct.pack("QQQ", rights, network, scopes)
    ruleset = call("syscall", _CREATE_RULESET, handled, len(handled), 0, purpose="use Landlock")
    _grant(ruleset, scratch, rights)
    for file in files:
        # A missing device needs no rule, and an anonymous pipe neither takes nor needs one.
        with contextlib.suppress(OSError):
            _grant(ruleset, file, rights & (_WRITE_FILE | _TRUNCATE | _CONTROL_DEVICE))
    call("syscall", _RESTRICT_SELF, ruleset, 0, purpose="apply Landlock")
    os.close(ruleset)


def _grant(ruleset: int, path: str, rights: int) -> None:
    descriptor = os.open(path, os.O_PATH)
    try:
        rule = struct.pack("=Qi", rights, descriptor)
        call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0, purpose=f"allow {path}")
    finally:
        os.close(descriptor)
