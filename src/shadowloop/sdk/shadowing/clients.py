"""In a shadow, see every request of the OpenAI and Anthropic clients, wrapped or not.

That is what holds an undecorated loop to its limits, and keeps the provider from acting for it.
"""

from collections.abc import Mapping
from types import ModuleType
from typing import Any, NoReturn

from shadowloop.records.formats.values import fields, items, text
from shadowloop.records.runs import Finding
from shadowloop.sdk.interceptor import Args, Kwargs, current_interceptor
from shadowloop.sdk.model_call import ModelCall
from shadowloop.sdk.position import current_scope
from shadowloop.sdk.requests import read_body
from shadowloop.sdk.shadowing.stage import Stage
from shadowloop.sdk.streams import follow
from shadowloop.sdk.wire import WireRequest
from shadowloop.sdk.wrapping import wrap

# Tools that the candidate runs itself, or that the provider runs to no effect outside the reply.
_HARMLESS_TOOLS = (
    *("function", "custom", "namespace", "tool_search", "web_search", "file_search"),
    *("code_interpreter", "code_execution", "image_generation"),
)


def watch_clients(library: ModuleType) -> None:
    """`library` is `openai` or `anthropic`. Their Azure, Bedrock and Vertex clients are covered."""
    provider = library.__name__

    def begin(args: Args, kwargs: Kwargs) -> ModelCall | None:
        stage = current_interceptor()
        if not isinstance(stage, Stage):
            return None
        request = WireRequest.of(kwargs.get("options") or args[2])
        if request.method != "get" and (
            harm := _harm(request.path, request.body, stage.job.live_ids)
        ):
            refuse(stage, harm)
        scope = current_scope.get()
        if scope is None or not request.asks_a_model:
            return None
        if scope.model_call is not None and scope.model_call.sees_the_wire:
            return None
        return _WireCall(scope, read_body(request.body, scope.run.memo), provider)

    for base in (library._base_client.SyncAPIClient, library._base_client.AsyncAPIClient):
        # `attach` may have given a subclass a method of its own, around the one of that time.
        for client in (base, *base.__subclasses__()):
            if "request" in vars(client):
                client.request = wrap(client.request, begin)


def refuse(stage: Stage, harm: str) -> NoReturn:
    """End the turn before something acts that the recording cannot answer for."""
    stage.stop("failed", f"hosted_tool: {harm}", Finding(None, "hosted_tool", harm))


class _WireCall(ModelCall):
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


def _harm(path: str, body: Mapping[str, Any], live_ids: list[str]) -> str | None:
    conversation = body.get("conversation")
    named = [*path.split("/"), fields(conversation).get("id", conversation)]
    if any(each in live_ids for each in named):
        return "the request would change history that the provider keeps for the live agent"
    kinds = [text(fields(tool).get("type")) or "function" for tool in items(body.get("tools"))]
    kinds += ["mcp"] if body.get("mcp_servers") else []
    hosted = next((kind for kind in kinds if not kind.startswith(_HARMLESS_TOOLS)), None)
    return hosted and f"the request offered a tool of type {hosted}, which could act for real"
