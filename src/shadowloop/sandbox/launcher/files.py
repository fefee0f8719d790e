"""The calls that open or change a file.

A path that was checked could change before the kernel reads it. So the watcher makes each change
itself, with the copy that it checked. It makes one at a time, so no link can appear in between.
"""

import errno
import os
import stat
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from . import kernel
from .paths import AT_CWD, DEVICES, Paths, is_within
from .processes import proc_field
from .syscalls import PausedSyscall, syscall_numbers

_AT_NO_FOLLOW, _AT_FOLLOW, _AT_EMPTY_PATH = 0x100, 0x400, 0x1000
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_MAX_ATTRIBUTE_BYTES = 65536
# Programs try these, and carry on if they cannot write them.
_UNREPORTED = ("/proc", "/dev/tty")
_REMOVALS = ("rmdir", "unlink", "rename")  # Each name also begins those of its variants.


class _Target(NamedTuple):
    """The positions of the arguments that name one file.

    With no `path`, the file is the descriptor at `folder`.
    """

    path: int | None
    folder: int | None = None
    when: Literal["always", "present", "absent", "linked"] = "present"
    """When the call would have changed something, were the path writable."""

    follow: bool = False
    flags: int | None = None
    """The position of the flags that can reverse `follow`."""


class _Change(NamedTuple):
    """A call that changes files, and what else it reads from the caller's memory."""

    targets: tuple[_Target, ...]
    text: int | None = None
    times: int | None = None
    value: int | None = None
    """The position of a buffer, whose size comes next."""


_ENTRY, _ENTRY_AT = _Target(0), _Target(1, 0)
_FILE, _FILE_AT = _Target(0, follow=True), _Target(1, 0, follow=True)
_OPEN_FILE = _Target(None, 0, follow=True)
_NEW, _NEW_AT = _Target(0, when="absent"), _Target(1, 0, "absent")

_CHANGES = {
    **dict.fromkeys(("unlink", "rmdir", "lchown"), _Change((_ENTRY,))),
    **dict.fromkeys(("truncate", "chmod", "chown"), _Change((_FILE,))),
    **dict.fromkeys(("fchmod", "fchown"), _Change((_OPEN_FILE,))),
    **dict.fromkeys(("mkdir", "mknod"), _Change((_NEW,))),
    **dict.fromkeys(("mkdirat", "mknodat"), _Change((_NEW_AT,))),
    **dict.fromkeys(("renameat", "renameat2"), _Change((_ENTRY_AT, _Target(3, 2, "always")))),
    **dict.fromkeys(("utime", "utimes"), _Change((_FILE,), times=1)),
    "unlinkat": _Change((_ENTRY_AT,)),
    "rename": _Change((_ENTRY, _Target(1, when="always"))),
    "link": _Change((_Target(0, when="linked"), _Target(1, when="absent"))),
    "linkat": _Change((_Target(1, 0, "linked", flags=4), _Target(3, 2, "absent"))),
    "symlink": _Change((_Target(1, when="absent"),), text=0),
    "symlinkat": _Change((_Target(2, 1, "absent"),), text=0),
    "fchmodat": _Change((_FILE_AT,)),
    "fchownat": _Change((_FILE_AT._replace(flags=4),)),
    "futimesat": _Change((_FILE_AT,), times=2),
    "utimensat": _Change((_FILE_AT._replace(flags=3),), times=2),
    "setxattr": _Change((_FILE,), text=1, value=2),
    "lsetxattr": _Change((_ENTRY,), text=1, value=2),
    "fsetxattr": _Change((_OPEN_FILE,), text=1, value=2),
    "removexattr": _Change((_FILE,), text=1),
    "lremovexattr": _Change((_ENTRY,), text=1),
    "fremovexattr": _Change((_OPEN_FILE,), text=1),
}
FILE_CALLS = ("open", "openat", "creat", *_CHANGES)


class Files:
    """Lets the command change files in scratch, and reports its attempts on any others."""

    def __init__(
        self,
        paths: Paths,
        replacements: Mapping[str, str],
        report: Callable[[str], None],
        *,
        has_landlock: bool,
    ) -> None:
        self._paths = paths
        self._replacements = replacements
        self._report = report
        self._has_landlock = has_landlock
        self._numbers = syscall_numbers()
        # Before Linux 5.19, a signal can restart a call that was already carried out.
        self._unanswered: dict[int, object] = {}

    def handle(self, call: PausedSyscall) -> None:
        if call.name == "openat":
            self._open(call, call.integer(0), call.text(1), call.integer(2), call.integer(3))
        elif call.name == "open":
            self._open(call, AT_CWD, call.text(0), call.integer(1), call.integer(2))
        elif call.name == "creat":
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
            self._open(call, AT_CWD, call.text(0), flags, call.integer(1))
        else:
            self._change(call, _CHANGES[call.name])

    def check(self, real_path: str, when: str) -> OSError | None:
        """Return the error for a change to this file, if it is outside, and report the attempt."""
        if self._paths.is_writable(real_path):
            return None
        if when == "linked":
            return kernel.refusal(errno.EXDEV)  # The file could be written through the new link.
        if when != "always" and os.path.lexists(real_path) != (when == "present"):
            return kernel.refusal(errno.ENOENT if when == "present" else errno.EEXIST)
        if "/__pycache__/" not in f"{real_path}/" and not _is_unreported(real_path):
            self._report(real_path)
        return kernel.refusal(errno.EROFS)

    def _open(self, call: PausedSyscall, folder: int, path: str, flags: int, mode: int) -> None:
        is_read = not flags & _WRITING
        if flags & os.O_PATH or not path:
            return call.proceed()
        if is_read and path in self._replacements:
            return _give_text(call, self._replacements[path], flags)
        # Most calls end here. Landlock keeps other processes closed, whatever link leads to them.
        if is_read and self._has_landlock and path[0] == "/" and path[:5] not in ("/proc", "/dev/"):
            return call.proceed()

        is_exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        follow = not (flags & os.O_NOFOLLOW or is_exclusive)
        real = self._paths.resolve(call, self._paths.absolute(call, path, folder), follow=follow)
        kind = _kind_of(real)
        if is_read and kind in (stat.S_IFCHR, stat.S_IFBLK) and real not in DEVICES:
            raise kernel.refusal(errno.EACCES)
        if is_read and not is_within(real, self._paths.private):
            return call.proceed()
        when = "always" if flags & os.O_CREAT else "present"
        if real not in DEVICES and (error := self.check(real, when)):
            raise error
        if kind == stat.S_IFIFO:
            return call.proceed()  # It waits for the other end, which the watcher must not do.

        if self._unanswered.pop(call.thread, None) == real:
            flags &= ~os.O_EXCL
        adopt_umask(call)
        descriptor = os.open(real + _ending(path), flags, mode & 0o7777)
        self._unanswered[call.thread] = real
        try:
            number = call.add_descriptor(descriptor, flags)
        finally:
            os.close(descriptor)  # The caller could not run the file while this copy is open.
        call.succeed(number)
        del self._unanswered[call.thread]
        return None

    def _change(self, call: PausedSyscall, change: _Change) -> None:
        arguments: list[kernel.Argument] = list(call.arguments)
        errors = []
        for target in change.targets:
            real, ending = self._resolve(call, target)
            if real == self._paths.scratch and call.name.startswith(_REMOVALS):
                # A link in its place would lead the clean-up to other files.
                raise kernel.refusal(errno.EBUSY)
            if real in DEVICES and change.times is not None:
                raise kernel.refusal(errno.EROFS)  # Touching one is no side effect to report.
            errors.append(self.check(real, target.when))
            arguments[target.path or 0] = os.fsencode(real + ending)
            if errors[-1] and errors[-1].errno == errno.ENOENT:
                break
        if error := next(filter(None, errors), None):
            raise error

        if change.text is not None:
            arguments[change.text] = os.fsencode(call.text(change.text))
        if change.times is not None and (pointer := call.arguments[change.times]):
            arguments[change.times] = call.read(pointer, 32).ljust(32, b"\0")
        if change.value is not None:
            pointer, size = call.arguments[change.value : change.value + 2]
            if size > _MAX_ATTRIBUTE_BYTES:
                raise kernel.refusal(errno.E2BIG)
            arguments[change.value] = call.read(pointer, size).ljust(size, b"\0")

        done = call.name, arguments
        if self._unanswered.pop(call.thread, None) != done:
            adopt_umask(call)
            if change.targets == (_OPEN_FILE,):
                kernel.call(call.name.removeprefix("f"), *arguments, purpose="change a file")
            else:
                kernel.call("syscall", self._numbers[call.name], *arguments, purpose="change it")
        self._unanswered[call.thread] = done
        call.succeed()
        del self._unanswered[call.thread]

    def _resolve(self, call: PausedSyscall, target: _Target) -> tuple[str, str]:
        """Return the real path of a call's target, and the ending that it was written with."""
        flags = 0 if target.flags is None else call.integer(target.flags)
        folder = AT_CWD if target.folder is None else call.integer(target.folder)
        path = ""
        if target.path is not None and (call.arguments[target.path] or folder == AT_CWD):
            path = call.text(target.path)
            if not path and not flags & _AT_EMPTY_PATH:
                raise kernel.refusal(errno.ENOENT)
        follow = not path or target.follow != bool(flags & (_AT_NO_FOLLOW | _AT_FOLLOW))
        absolute = self._paths.absolute(call, path, folder)
        if call.name.startswith(_REMOVALS):
            absolute = absolute.rstrip("/")  # These take "link/" for the link, and then fail.
        return self._paths.resolve(call, absolute, follow=follow), _ending(path)


def adopt_umask(call: PausedSyscall) -> None:
    """Give new files the mode that they would get from the caller."""
    os.umask(int(proc_field(f"{call.thread}/status", "Umask"), 8))


def _is_unreported(path: str) -> bool:
    return is_within(path, *_UNREPORTED) and not is_within(path, "/proc/sys")


def _ending(path: str) -> str:
    """Return the end of a path that says that it must be a folder, which resolving drops."""
    if path.rpartition("/")[2] in (".", ".."):
        return "/."
    return "/" if path.endswith("/") else ""


def _kind_of(path: str) -> int | None:
    try:
        return stat.S_IFMT(os.stat(path).st_mode)
    except OSError:
        return None


def _give_text(call: PausedSyscall, text: str, flags: int) -> None:
    """Answer a call to open a file with a file in memory that has this text."""
    file = kernel.call("syscall", syscall_numbers()["memfd_create"], b"text", 0, purpose="open")
    try:
        os.pwrite(file, text.encode(), 0)
        call.succeed(call.add_descriptor(file, flags))
    finally:
        os.close(file)
