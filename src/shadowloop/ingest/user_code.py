"""The code that a configuration names as `module:function`, found from the file's folder."""

import logging
import pkgutil
import sys
from pathlib import Path
from typing import Any

from shadowloop.records.candidates import Candidate
from shadowloop.records.config import Agent, Comparator, Config
from shadowloop.records.errors import InputError
from shadowloop.records.ids import derive_id

log = logging.getLogger(__name__)


def with_user_code(config: Config, folder: Path) -> Config:
    """Comparators are imported. Entries are only read: they must not run in this process."""
    agents = {name: _with_code(agent, folder) for name, agent in config.agents.items()}
    return config.model_copy(update={"agents": agents})


def _with_code(agent: Agent, folder: Path) -> Agent:
    def placed(candidate: Candidate) -> Candidate:
        code = code_digest(folder, candidate.entry) if candidate.entry else ""
        return candidate.model_copy(update={"folder": folder, "code": code})

    return agent.model_copy(
        update={
            "candidates": {name: placed(each) for name, each in agent.candidates.items()},
            "control": tuple(map(placed, agent.control)),
            "loaded_comparator": _comparator(folder, agent.comparator)
            if agent.comparator
            else None,
        }
    )


def code_digest(folder: Path, function: str) -> str:
    """Of the function's module, or all its files if it is a package. Empty if it is elsewhere."""
    module = folder.joinpath(*function.partition(":")[0].split("."))
    files = [module.with_suffix(".py"), *sorted(module.rglob("*.py"))]
    sources = [file.read_bytes().replace(b"\r\n", b"\n") for file in files if file.is_file()]
    return derive_id(*sources) if sources else ""


def _comparator(folder: Path, name: str) -> Comparator:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    try:
        function = pkgutil.resolve_name(name)
    except Exception as error:  # noqa: BLE001 (the user's module may raise anything)
        raise InputError(f'the comparator "{name}" cannot be loaded: {error!r}') from None
    complaints: set[str] = set()

    def is_same(tool: str, reference: Any, candidate: Any) -> bool:
        """A comparator that fails must neither stop ingest nor hide a difference."""
        try:
            return bool(function(tool, reference, candidate))
        except Exception as error:  # noqa: BLE001
            if tool not in complaints:
                complaints.add(tool)
                log.warning("%s raised %r on %s, so those calls differ", name, error, tool)
            return False

    return Comparator(is_same, code_digest(folder, name))
