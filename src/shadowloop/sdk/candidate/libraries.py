"""Patches each model client, HTTP library and framework as soon as a candidate imports it."""

import importlib
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from shadowloop.formats.values import fields
from shadowloop.sdk import gemini_client
from shadowloop.sdk.candidate.entry_source import ServerStarted
from shadowloop.sdk.candidate.outbound import HTTP_LIBRARIES, check_before, check_provider_request
from shadowloop.sdk.candidate.propagation import propagate_turn_context
from shadowloop.sdk.candidate.tool_replay import ToolReplayer
from shadowloop.sdk.decorators import wrap
from shadowloop.sdk.model_decorator import BEDROCK
from shadowloop.sdk.patching import around, patch, tap_client
from shadowloop.sdk.tracing.interceptor import Args, Kwargs, current_interceptor
from shadowloop.sdk.tracing.model_call import OpenModelCall
from shadowloop.sdk.tracing.requests import WireRequest, read_body
from shadowloop.sdk.tracing.run import current_scope
from shadowloop.sdk.tracing.snapshots import bind_arguments
from shadowloop.sdk.tracing.streams import wrap_stream

_CLIENTS = ("openai", "anthropic")
_AWS_CLIENTS = {"botocore.client": "BaseClient", "aiobotocore.client": "AioBaseClient"}
_SERVER = "uvicorn.server"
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
"""Maps the module that holds a framework's tools to the integration that intercepts them.

The integration is loaded right after that module, in the middle of the framework's import. It may
import only what is complete by then.
"""

patch_errors: list[str] = []
"""Why libraries could not be patched. While there is any, every turn is skipped."""


def prepare_libraries() -> None:
    """Patch the libraries that are loaded, and arrange to patch the others on import.

    Only a worker calls this. No live work may run in its process afterwards.
    """
    propagate_turn_context()
    watched = {
        *_CLIENTS,
        *_AWS_CLIENTS,
        gemini_client.PACKAGE,
        *HTTP_LIBRARIES,
        *_FRAMEWORKS,
        _SERVER,
    }
    loaded = watched & sys.modules.keys()
    sys.meta_path.insert(0, _PostImportHook(watched - loaded))
    for name in sorted(loaded):
        _prepare(sys.modules[name])


def _prepare(module: ModuleType) -> None:
    """Patch one module. A failure stops every turn, even if the candidate catches the error."""
    name = module.__name__
    try:
        if name in _CLIENTS:
            _tap_clients(module)
        elif name in _AWS_CLIENTS:
            client = getattr(module, _AWS_CLIENTS[name])
            patch(client, "_make_api_call", partial(wrap, begin=_begin_converse))
        elif name == gemini_client.PACKAGE:
            _tap_gemini(module)
        elif name in HTTP_LIBRARIES:
            HTTP_LIBRARIES[name](module)
        elif name == _SERVER:
            patch(module.Server, "run", around(_refuse_to_serve))
        else:
            integration = f"shadowloop.integrations.{_FRAMEWORKS[name]}"
            importlib.import_module(integration).intercept()
    except Exception as error:
        patch_errors.append(
            f"this version of {name.partition('.')[0]} cannot be intercepted: {error}"
        )
        raise


class _PostImportHook(MetaPathFinder):
    """Calls `_prepare` on each of the named modules, as soon as it has been executed."""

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


def _tap_clients(library: ModuleType) -> None:
    """Check and record every request of the `openai` or `anthropic` clients, wrapped or not.

    This holds an undecorated loop to its limits, and keeps the provider from acting for it. The
    Azure, Bedrock and Vertex clients are covered too.
    """
    provider = library.__name__

    def begin(request: WireRequest) -> OpenModelCall | None:
        check_provider_request(request)
        return _begin_model_call(request.body, provider) if request.asks_a_model else None

    for base in (library._base_client.SyncAPIClient, library._base_client.AsyncAPIClient):
        # `attach` may have given a subclass its own `request`, which bypasses the base's patch.
        for client in (base, *base.__subclasses__()):
            if "request" in vars(client):
                tap_client(client, begin)


def _tap_gemini(library: ModuleType) -> None:
    """Record the `google-genai` client, and check each of its requests before that."""

    def check(*args: Any, **kwargs: Any) -> None:
        check_provider_request(gemini_client.read_request(args, kwargs))

    gemini_client.patch_client()
    for name in gemini_client.SENDERS:
        check_before(library._api_client.BaseApiClient, name, check)


def _begin_converse(args: Args, kwargs: Kwargs) -> OpenModelCall | None:
    """Begin the call of an AWS client, if it is one of Bedrock's Converse API."""
    call = bind_arguments(("self", "operation_name", "api_params"), args, kwargs)
    operation, request = call["operation_name"], call["api_params"]
    if operation not in ("Converse", "ConverseStream"):
        return None
    check_provider_request(WireRequest("post", "/model/-/converse", request))
    return _begin_model_call({**request, "stream": operation == "ConverseStream"}, BEDROCK)


def _begin_model_call(body: Mapping[str, Any], provider: str) -> OpenModelCall | None:
    """Begin a call that is seen in a client, unless a wrapper around it has begun it already."""
    scope = current_scope()
    if scope is None or not isinstance(current_interceptor(), ToolReplayer):
        return None
    if scope.model_call is not None and scope.model_call.records_client_request:
        return None
    return _ClientModelCall(scope, read_body(body, scope.run.memo, provider), provider)


class _ClientModelCall(OpenModelCall):
    """A model call seen in the client, whose result may be a response that is not read yet.

    The clients' `with_raw_response` and `with_streaming_response` return those.
    """

    def end(self, result: object = None, error: BaseException | None = None) -> None:
        if hasattr(result, "_parse") and not fields(result)["http_response"].is_closed:
            self._end_when_read(result)
        else:
            super().end(result, error)

    def _end_when_read(self, response: Any) -> None:
        original_parse, original_close = response._parse, getattr(response, "close", None)

        def parse(**options: Any) -> Any:
            parsed = original_parse(**options)
            if (stream := wrap_stream(parsed, self)) is not None:
                return stream
            self.end(parsed)
            return parsed

        def close() -> Any:
            # A response that was read as bytes still counts as a step.
            self.abandon()
            return original_close() if original_close else None

        response._parse, response.close = parse, close


def _refuse_to_serve(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """End the import of a script with no main block, which would otherwise serve for ever."""
    if threading.current_thread() is threading.main_thread():
        raise ServerStarted("the module starts a server as it is imported")
    return run(*args, **kwargs)
