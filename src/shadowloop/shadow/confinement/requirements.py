"""What a machine needs in order to confine, and what to do where it falls short."""

import platform
import re
import sys
from pathlib import Path

from shadowloop.shadow.confinement.launcher.syscalls import ARCHITECTURES

# For mount_setattr, which makes every mount read-only at once or fails.
_OLDEST_KERNEL = (5, 12)

# A kernel setting, the value that gets in the way, and the remedy.
_SETTINGS = (
    (
        "kernel/apparmor_restrict_unprivileged_userns",
        "1",
        "AppArmor limits user namespaces here: give this Python a profile that allows `userns`, "
        "or set the sysctl kernel.apparmor_restrict_unprivileged_userns=0.",
    ),
    ("kernel/unprivileged_userns_clone", "0", "Set the sysctl kernel.unprivileged_userns_clone=1."),
    ("user/max_user_namespaces", "0", "Raise the sysctl user.max_user_namespaces."),
    ("kernel/yama/ptrace_scope", "3", "The sysctl kernel.yama.ptrace_scope must be 2 or less."),
)
_CONTAINER = (
    "In a container, the default seccomp and AppArmor profiles forbid user namespaces and mounts: "
    "run Docker with `--security-opt seccomp=unconfined --security-opt apparmor=unconfined`, "
    "or set both profiles to Unconfined in Kubernetes."
)


def unsupported_system() -> str | None:
    system = platform.system()
    if system != "Linux":
        name = "macOS" if system == "Darwin" else system
        return f"Confinement needs Linux, and this is {name}. Use a Linux container or machine."
    if platform.machine() not in ARCHITECTURES or sys.maxsize < 2**32:
        return f"Confinement needs a 64-bit Python on x86_64 or aarch64, not {platform.machine()}."
    release = platform.release()
    if tuple(int(part) for part in re.findall(r"\d+", release)[:2]) < _OLDEST_KERNEL:
        return f"Confinement needs Linux 5.12 or later, and this is {release}. Upgrade the kernel."
    return None


def remedy() -> str:
    """The likeliest cure on a supported system where the set-up failed."""
    advice = [cure for name, value, cure in _SETTINGS if _setting(name) == value]
    if "\nSeccomp:\t2" in _read(Path("/proc/self/status")) or not advice:
        advice.insert(0, _CONTAINER)
    return " ".join(advice)


def _setting(name: str) -> str:
    return _read(Path("/proc/sys", name)).strip()


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
