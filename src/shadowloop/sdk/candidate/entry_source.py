"""Lets a worker find the entry that a service gave to `shadow_app`.

Only names and code pass between them. No object of the service does, so a worker cannot share a
queue, a thread or a connection with live work.
"""

import contextlib
import functools
import hashlib
import importlib
import importlib.util
import marshal
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

Entry = Callable[..., Any]

# A script runs again under the name that `multiprocessing` uses, which skips its main block.
_SCRIPT_NAMES = _MAIN, _SCRIPT = "__main__", "__mp_main__"
_ADVICE = "give shadow_app a function that is defined at the top level of a module's file"

# The entries that each line of a module's top level has mounted. Only a worker keeps them.
_mounted: dict[tuple[str, int], list[Entry]] = defaultdict(list)
_mount_counts: dict[tuple[str, int], int] = defaultdict(int)
_is_worker = False


class EntrySource(NamedTuple):
    """A module to import, and the ways to find the entry in it, in the order that they are tried.

    Attributes:
        name: The entry's qualified name, if that leads to it.
        code: Its marshalled code in hex, if it is a function that encloses no values.
        mount: The top-level line that led to `shadow_app`, and how often it had done so before.
    """

    title: str
    module: str = ""
    package: str | None = None
    file: str | None = None
    digest: str | None = None
    name: str | None = None
    code: str | None = None
    mount: tuple[int, int] | None = None


class ServerStarted(SystemExit):
    """Ends the import of a script at the line where it starts its server."""


def locate(entry: Entry, caller: FrameType | None) -> EntrySource:
    """Return where `entry` comes from. `caller` is the frame that called `shadow_app`."""
    qualified = getattr(entry, "__qualname__", type(entry).__name__)
    module = str(getattr(entry, "__module__", None))
    title = f"{module}:{qualified}"
    while caller is not None and caller.f_code.co_name != "<module>":
        caller = caller.f_back
    mount = _record_mount(entry, caller) if caller else None

    code = None
    if isinstance(entry, FunctionType) and not (
        entry.__closure__ or entry.__defaults__ or entry.__kwdefaults__
    ):
        code = marshal.dumps(entry.__code__).hex()
    if _find(sys.modules.get(module), qualified) is entry:
        return _in_module(title, vars(sys.modules[module]))._replace(name=qualified, code=code)
    if code:
        return _in_module(title, entry.__globals__)._replace(code=code)
    return _in_module(title, caller.f_globals if caller else {})._replace(mount=mount)


def load(source: EntrySource) -> Entry:
    """Import the entry in a worker, and return it.

    Raises:
        ImportError: It cannot be found, or its file has changed since the service started.
    """
    global _is_worker
    _is_worker = True
    if source.file is None:
        raise ImportError(f"it does not come from a file; {_ADVICE}")
    if _digest(source.file) != source.digest:
        raise ImportError(f"{source.file} has changed since the service started; restart that")
    module = _import(source, source.file)
    if source.name and (entry := _find(module, source.name)):
        return entry
    if source.code:
        return FunctionType(marshal.loads(bytes.fromhex(source.code)), vars(module))
    if source.mount:
        line, earlier = source.mount
        if found := _mounted[source.file, line][earlier:]:
            return found[0]
    raise ImportError(f"importing {Path(source.file).name} does not create it; {_ADVICE}")


def _record_mount(entry: Entry, frame: FrameType) -> tuple[int, int]:
    location = _file_of(frame.f_globals) or "", frame.f_lineno
    if _is_worker:
        _mounted[location].append(entry)
    _mount_counts[location] += 1
    return frame.f_lineno, _mount_counts[location] - 1


def _in_module(title: str, names: Mapping[str, Any]) -> EntrySource:
    file = _file_of(names)
    digest = file and _digest(file)
    return EntrySource(title, str(names.get("__name__")), names.get("__package__"), file, digest)


def _file_of(names: Mapping[str, Any]) -> str | None:
    file = str(names.get("__file__") or "<none>")
    return None if file.startswith("<") else str(Path(file).resolve())


def _digest(file: str) -> str | None:
    with contextlib.suppress(OSError):  # The module may be inside a zip file.
        return hashlib.sha256(Path(file).read_bytes()).hexdigest()
    return None


def _find(module: ModuleType | None, qualified: str) -> Entry | None:
    found: Any = functools.reduce(
        lambda at, name: getattr(at, name, None), qualified.split("."), module
    )
    return found if callable(found) else None


def _import(source: EntrySource, file: str) -> ModuleType:
    is_script = source.module in _SCRIPT_NAMES
    if not is_script and _importable_file(source.module) == file:
        return importlib.import_module(source.module)
    module = ModuleType(_SCRIPT if is_script else source.module)
    module.__file__, module.__package__ = file, source.package
    sys.modules.update(dict.fromkeys(_SCRIPT_NAMES if is_script else [source.module], module))
    with contextlib.suppress(ServerStarted):
        SourceFileLoader(module.__name__, file).exec_module(module)
    return module


def _importable_file(module: str) -> str | None:
    try:
        spec = importlib.util.find_spec(module)
    except (ModuleNotFoundError, ValueError):
        return None
    return _file_of({"__file__": spec and spec.origin})
