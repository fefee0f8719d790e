"""The code that a configuration names as `module:function`, found from the file's folder."""

import ast
import importlib.util
import inspect
import logging
import sys
import traceback
from collections.abc import Collection, Iterator, Sequence
from importlib.machinery import ModuleSpec
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from shadowloop.records.errors import InputError
from shadowloop.records.matching import Comparator
from shadowloop.sandbox.entry import code_digest, module_path, source_digest
from shadowloop.sdk.tracing.snapshots import signature_of
from shadowloop.server.config.assertions import CustomAssertion
from shadowloop.server.config.candidates import Candidate
from shadowloop.server.config.root import AgentConfig, Config

log = logging.getLogger(__name__)


def with_user_code(config: Config, folder: Path) -> Config:
    """Comparators and assertions are imported. Entries must not run here, so they are only read."""
    agents = {name: _with_code(agent, folder) for name, agent in config.agents.items()}
    return config.model_copy(update={"agents": agents, "folder": folder})


def without_user_code(agent: AgentConfig) -> AgentConfig:
    """It still names its functions, so that another process can load them."""
    assertions = agent.assertions.model_copy(update={"loaded": ()})
    return agent.model_copy(update={"loaded_comparator": None, "assertions": assertions})


def _with_code(agent: AgentConfig, folder: Path) -> AgentConfig:
    def placed(candidate: Candidate) -> Candidate:
        code = code_digest(folder, candidate.entry) if candidate.entry else ""
        return candidate.model_copy(update={"folder": folder, "code": code})

    loaded = tuple(_assertion(folder, name) for name in agent.assertions.python)
    return agent.model_copy(
        update={
            "candidates": {name: placed(candidate) for name, candidate in agent.candidates.items()},
            "control": tuple(map(placed, agent.control)),
            "loaded_comparator": _comparator(folder, agent.comparator)
            if agent.comparator
            else None,
            "assertions": agent.assertions.model_copy(update={"loaded": loaded}),
        }
    )


def _load(folder: Path, name: str, role: str, parameters: Sequence[str]) -> tuple[Any, str]:
    """The function, and a digest of its code."""
    try:
        module = _load_module(folder, name)
        function = attrgetter(name.partition(":")[2])(module)
    except (Exception, SystemExit) as error:  # noqa: BLE001 (the user's module may raise anything)
        cause = f"{type(error).__name__}: {error}"
        frames = traceback.extract_tb(error.__traceback__)
        if own := [
            frame
            for frame in frames[1:]
            if frame.filename != __file__ and folder in Path(frame.filename).parents
        ]:
            cause += f" ({Path(own[-1].filename).name}, line {own[-1].lineno})"
        raise InputError(f'the {role} "{name}" cannot be loaded: {cause}') from None
    is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    if is_async or not callable(function):
        raise InputError(f'the {role} "{name}" is not a plain function')
    try:
        if signature := signature_of(function):
            signature.bind(*parameters)
    except TypeError:
        raise InputError(f'the {role} "{name}" must take ({", ".join(parameters)})') from None
    installed = [Path(file)] if (file := getattr(module, "__file__", None)) else []
    return function, source_digest(source_files(folder, name)) or source_digest(installed)


def source_files(folder: Path, function: str) -> list[Path]:
    """Return the files of `module:function`, and those in the folder that they import.

    The module's own file is listed even if it is missing.
    """
    module = module_path(folder, function)
    files = [module.with_suffix(".py"), *sorted(module.rglob("*.py"))]
    known = set(files)
    for file in files:  # The list grows as it is read.
        for imported in _imported_files(folder, file):
            if imported not in known and imported.is_file():
                known.add(imported)
                files.append(imported)
    return files


def _imported_files(folder: Path, file: Path) -> Iterator[Path]:
    """Yield the files that a file's imports would load, if they were in the folder."""
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):  # Loading it reports the error.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start, prefix = folder, ""
            if isinstance(node, ast.ImportFrom):
                prefix = f"{node.module}." if node.module else ""
                if 0 < node.level <= len(file.parents):
                    start = file.parents[node.level - 1]
            for alias in node.names:
                path, parts = start, (prefix + alias.name).split(".")
                for part in parts if parts[0] != "shadowloop" else ():
                    path /= part
                    yield from (path.with_suffix(".py"), path / "__init__.py")


def forget_modules(folder: Path, files: Collection[Path]) -> None:
    """Make the next import of these files run them again, and let their old modules be freed."""
    packages = {parent for file in files for parent in file.parents if folder in parent.parents}
    places = set(map(str, (*files, *packages)))
    for name, module in list(sys.modules.items()) if places else ():
        names = getattr(module, "__dict__", {})
        # A package that is only a folder has no file, but it does hold its old modules.
        spec = names.get("__spec__")
        is_folder = spec and not spec.origin and str(folder.joinpath(*name.split("."))) in places
        if is_folder or names.get("__file__") in places:
            sys.modules.pop(name, None)


def _assertion(folder: Path, name: str) -> CustomAssertion:
    function, code = _load(folder, name, "assertion", ["run"])
    return CustomAssertion(name.partition(":")[2], function, code)


def _comparator(folder: Path, name: str) -> Comparator:
    parameters = ["tool", "reference_arguments", "candidate_arguments"]
    function, code = _load(folder, name, "comparator", parameters)
    if inspect.isgeneratorfunction(function):  # always true, so it would hide every difference
        raise InputError(f'the comparator "{name}" is not a plain function')
    reported_tools: set[str] = set()

    def is_same(tool: str, reference: Any, candidate: Any) -> bool:
        """A comparator that fails must neither stop ingest nor hide a difference."""
        try:
            return bool(function(tool, reference, candidate))
        except (Exception, SystemExit) as error:  # noqa: BLE001
            if tool not in reported_tools:
                reported_tools.add(tool)
                # Its message can quote the arguments, and no erasure reaches a log.
                frame = traceback.extract_tb(error.__traceback__)[-1]
                log.warning(
                    "%s raised %s on %s, at %s:%s, so those calls differ",
                    *(name, type(error).__name__, tool, frame.filename, frame.lineno),
                )
            return False

    return Comparator(is_same, code)


def _load_module(folder: Path, function: str) -> ModuleType:
    """A module in the folder is run from its source each time.

    An import could give the code from before an edit, or another module of that name, and the
    tables would then keep its answers under the digest of this file.
    """
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    importlib.invalidate_caches()
    name, path = function.partition(":")[0], module_path(folder, function)
    files = [file for file in (path / "__init__.py", path.with_suffix(".py")) if file.is_file()]
    if not files:
        return importlib.import_module(name)
    own_name = f"{name}_{code_digest(folder, function)}"
    module = importlib.util.module_from_spec(
        importlib.util.spec_from_file_location(own_name, files[0]) or ModuleSpec(own_name, None)
    )
    sys.modules[own_name] = module
    exec(compile(files[0].read_bytes(), files[0], "exec", optimize=0), vars(module))
    return module
