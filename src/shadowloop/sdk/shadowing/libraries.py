"""Prepare each model client and framework for shadows, as soon as the candidate imports it."""

import importlib
import sys
import threading
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from shadowloop.sdk.shadowing.clients import watch_clients
from shadowloop.sdk.shadowing.entry_source import ServerStarted
from shadowloop.sdk.shadowing.http_libraries import HTTP_LIBRARIES
from shadowloop.sdk.shadowing.offshoots import follow_offshoots

_CLIENTS = ("openai", "anthropic")
_SERVER = "uvicorn.server"
# A module that holds a framework's tools, and ours whose `intercept` stands in their way.
# Ours may import only what is whole by the end of that module's import.
_FRAMEWORKS = {
    "agents.run_internal.run_loop": "openai_agents",
    "autogen_agentchat.agents": "autogen_agents",
    "autogen_core.tools": "autogen_tools",
    "langchain_core.tools.base": "langchain",
    "llama_index.core.agent.workflow": "llama_index_agents",
    "llama_index.core.tools.function_tool": "llama_index_tools",
    "mcp.client.session": "mcp",
    "pydantic_ai": "pydantic_ai",
}

unprepared: list[str] = []  # while there are any, no turn is played


def prepare_libraries() -> None:
    """Only a worker calls this. No live work may run in its process afterwards."""
    follow_offshoots()
    watched = {*_CLIENTS, *HTTP_LIBRARIES, *_FRAMEWORKS, _SERVER}
    loaded = watched & sys.modules.keys()
    sys.meta_path.insert(0, _AfterImport(watched - loaded))
    for name in sorted(loaded):
        _prepare(sys.modules[name])


def _prepare(module: ModuleType) -> None:
    """A version that cannot be patched stops every turn, even if the error is caught."""
    name = module.__name__
    try:
        if name in _CLIENTS:
            watch_clients(module)
        elif name in HTTP_LIBRARIES:
            HTTP_LIBRARIES[name](module)
        elif name == _SERVER:
            _stop_at_server(module.Server)
        else:
            ours = f"shadowloop.sdk.shadowing.frameworks.{_FRAMEWORKS[name]}"
            importlib.import_module(ours).intercept()
    except Exception as error:
        unprepared.append(
            f"this version of {name.partition('.')[0]} cannot be intercepted: {error}"
        )
        raise


def _stop_at_server(server: Any) -> None:
    """A script with no main block would serve for ever, and its import would never end."""
    plain = server.run

    def run(*args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is threading.main_thread():
            raise ServerStarted("the module starts a server as it is imported")
        return plain(*args, **kwargs)

    server.run = run


class _AfterImport(MetaPathFinder):
    def __init__(self, names: set[str]) -> None:
        self._names = names

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in self._names else None
        if spec is None or spec.loader is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_prepare(module: ModuleType) -> None:
            execute(module)
            _prepare(module)

        loader.exec_module = execute_and_prepare
        return spec
