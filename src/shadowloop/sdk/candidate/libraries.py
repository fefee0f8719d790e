"""Preparing each model client and framework for shadows, as soon as the candidate imports it."""

import importlib
import sys
import threading
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from shadowloop.formats.values import fields
from shadowloop.sdk.candidate.entry_source import ServerStarted
from shadowloop.sdk.candidate.outbound import HTTP_LIBRARIES, check_provider_request
from shadowloop.sdk.candidate.propagation import follow_offshoots
from shadowloop.sdk.candidate.tool_replay import ToolReplayer
from shadowloop.sdk.decorators import wrap
from shadowloop.sdk.tracing.interceptor import Args, Kwargs, current_interceptor
from shadowloop.sdk.tracing.model_call import OpenModelCall
from shadowloop.sdk.tracing.requests import WireRequest, read_body
from shadowloop.sdk.tracing.run import current_scope
from shadowloop.sdk.tracing.streams import follow

# In a shadow, see every request of the OpenAI and Anthropic clients, wrapped or not.
#
# That is what holds an undecorated loop to its limits, and keeps the provider from acting for it.


def watch_clients(library: ModuleType) -> None:
    """`library` is `openai` or `anthropic`. Their Azure, Bedrock and Vertex clients are covered."""
    provider = library.__name__

    def begin(args: Args, kwargs: Kwargs) -> OpenModelCall | None:
        request = WireRequest.of(kwargs.get("options") or args[2])
        check_provider_request(request)
        scope = current_scope()
        if (
            scope is None
            or not request.asks_a_model
            or not isinstance(current_interceptor(), ToolReplayer)
        ):
            return None
        if scope.model_call is not None and scope.model_call.records_client_request:
            return None
        return _WireCall(scope, read_body(request.body, scope.run.memo), provider)

    for base in (library._base_client.SyncAPIClient, library._base_client.AsyncAPIClient):
        # `attach` may have given a subclass a method of its own, around the one of that time.
        for client in (base, *base.__subclasses__()):
            if "request" in vars(client):
                client.request = wrap(client.request, begin)


class _WireCall(OpenModelCall):
    """`with_raw_response` and `with_streaming_response` can give a response not yet read."""

    def end(self, result: object = None, error: BaseException | None = None) -> None:
        if hasattr(result, "_parse") and not fields(result)["http_response"].is_closed:
            self._end_when_read(result)
        else:
            super().end(result, error)

    def _end_when_read(self, response: Any) -> None:
        plain_parse, plain_close = response._parse, getattr(response, "close", None)

        def parse(**options: Any) -> Any:
            parsed = plain_parse(**options)
            if (stream := follow(parsed, self)) is not None:
                return stream
            self.end(parsed)
            return parsed

        def close() -> Any:
            self.abandon()  # one that was read as bytes is a step all the same
            return plain_close() if plain_close else None

        response._parse, response.close = parse, close


_CLIENTS = ("openai", "anthropic")
_SERVER = "uvicorn.server"
# A module that holds a framework's tools, and ours whose `intercept` stands in their way.
# Ours may import only what is whole by the end of that module's import.
_FRAMEWORKS = {
    "agents.run_internal.run_loop": "openai_agents.intercept",
    "autogen_agentchat.agents": "autogen.intercept_agents",
    "autogen_core.tools": "autogen.intercept_tools",
    "langchain_core.tools.base": "langchain.intercept",
    "llama_index.core.agent.workflow": "llama_index.intercept_agents",
    "llama_index.core.tools.function_tool": "llama_index.intercept_tools",
    "mcp.client.session": "mcp.intercept",
    "pydantic_ai": "pydantic_ai.intercept",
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
            ours = f"shadowloop.integrations.{_FRAMEWORKS[name]}"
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
