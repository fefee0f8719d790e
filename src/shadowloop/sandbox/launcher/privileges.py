"""Gaining the capabilities that the set-up needs, and giving them up for good."""

import os
import struct
from pathlib import Path

from .kernel import call, prctl

_NEW_MOUNTS = 0x00020000
_NEW_IPC = 0x08000000
_NEW_USERS = 0x10000000
_NEW_PIDS = 0x20000000
_NEW_NETWORK = 0x40000000

_PR_CAPBSET_DROP = 24
_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION_3 = 0x20080522


def enter_namespaces() -> None:
    """The caller keeps its user id. Its next child is process 1 of the new PID namespace."""
    user, group = os.geteuid(), os.getegid()
    everything = _NEW_USERS | _NEW_MOUNTS | _NEW_NETWORK | _NEW_PIDS | _NEW_IPC
    call("unshare", everything, purpose="create a user namespace")
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")


def separate_mounts() -> None:
    call("unshare", _NEW_MOUNTS, purpose="create a mount namespace")


def drop_capabilities() -> None:
    # Root regains whatever is in the bounding set each time that it runs a program.
    last = int(Path("/proc/sys/kernel/cap_last_cap").read_text())
    for capability in range(last + 1):
        prctl(_PR_CAPBSET_DROP, capability, purpose="drop a capability")
    this_process = struct.pack("Ii", _CAPABILITY_VERSION_3, 0)
    call("capset", this_process, bytes(24), purpose="drop capabilities")
    prctl(_PR_SET_NO_NEW_PRIVS, 1, purpose="forbid new privileges")
