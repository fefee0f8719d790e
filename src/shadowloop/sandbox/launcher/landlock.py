"""Landlock rules, which close the FIFOs and Unix sockets that a read-only mount leaves open."""

import contextlib
import os
import struct
from collections.abc import Sequence

from .kernel import call

# Version 1 forbids every rename between folders, which would break ordinary use of scratch.
COVERS_FIFOS = 2
COVERS_UNIX_SOCKETS = 9

_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446
_ASK_VERSION = 1
_PATH_BENEATH = 1

_WRITE_FILE = 1 << 1
_MOVE_BETWEEN_FOLDERS = 1 << 13
_REACH_UNIX_SOCKET = 1 << 16


def version() -> int:
    """Return the kernel's version of Landlock, or 0 if it has none."""
    try:
        return call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION, purpose="find Landlock")
    except OSError:
        return 0


def restrict(version: int, folders: Sequence[str], files: Sequence[str]) -> None:
    """Let this process and its descendants write only in `folders` and to `files`."""
    if version < COVERS_FIFOS:
        return
    rights = _WRITE_FILE | _MOVE_BETWEEN_FOLDERS
    if version >= COVERS_UNIX_SOCKETS:
        rights |= _REACH_UNIX_SOCKET
    handled = struct.pack("Q", rights)
    ruleset = call("syscall", _CREATE_RULESET, handled, len(handled), 0, purpose="use Landlock")
    for folder in folders:
        _grant(ruleset, folder, rights)
    for file in files:
        # A missing device needs no rule, and an anonymous pipe neither takes nor needs one.
        with contextlib.suppress(OSError):
            _grant(ruleset, file, _WRITE_FILE)
    call("syscall", _RESTRICT_SELF, ruleset, 0, purpose="apply Landlock")
    os.close(ruleset)


def _grant(ruleset: int, path: str, rights: int) -> None:
    descriptor = os.open(path, os.O_PATH)
    try:
        rule = struct.pack("=Qi", rights, descriptor)
        call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0, purpose=f"allow {path}")
    finally:
        os.close(descriptor)
