"""In a shadow, see every request of the OpenAI and Anthropic clients, wrapped or not.

That is what holds an undecorated loop to its limits, and keeps the provider from acting for it.
"""

from types import ModuleType
from typing import Any

from shadowloop.records.formats.values import fields
from shadowloop.sdk.interceptor import Args, Kwargs, current_interceptor
from shadowloop.sdk.model_call import ModelCall
from shadowloop.sdk.position import current_scope
from shadowloop.sdk.requests import read_body
from shadowloop.sdk.shadowing.outbound import check_provider_request
from shadowloop.sdk.shadowing.stage import Stage
from shadowloop.sdk.streams import follow
from shadowloop.sdk.wire import WireRequest
from shadowloop.sdk.wrapping import wrap


def watch_clients(library: ModuleType) -> None:
    """`library` is `openai` or `anthropic`. Their Azure, Bedrock and Vertex clients are covered."""
    provider = library.__name__

    def begin(args: Args, kwargs: Kwargs) -> ModelCall | None:
        request = WireRequest.of(kwargs.get("options") or args[2])
        check_provider_request(request)
        scope = current_scope.get()
        if (
            scope is None
            or not request.asks_a_model
            or not isinstance(current_interceptor(), Stage)
        ):
            return None
        if scope.model_call is not None and scope.model_call.sees_the_wire:
            return None
        return _WireCall(scope, read_body(request.body, scope.run.memo), provider)

    for base in (library._base_client.SyncAPIClient, library._base_client.AsyncAPIClient):
        # `attach` may have given a subclass a method of its own, around the one of that time.
        for client in (base, *base.__subclasses__()):
            if "request" in vars(client):
                client.request = wrap(client.request, begin)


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
