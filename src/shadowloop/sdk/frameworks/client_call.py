"""A model call that begins in a framework's hook, and learns its content from the HTTP client.

A framework rewrites messages, schemas and settings after its last hook, and drops part of the
usage. So its own account is used only for a client that `client_tap` does not know.
"""

import time
from collections.abc import Callable, Mapping
from typing import Any

from shadowloop.records import attributes
from shadowloop.records.formats import chat
from shadowloop.records.messages import Reply
from shadowloop.records.runs import Status
from shadowloop.sdk.boundary import guarded
from shadowloop.sdk.frameworks.attachment import Attachment
from shadowloop.sdk.frameworks.client_tap import TapListener, tap_clients
from shadowloop.sdk.model_call import ModelCall, read_provider_reply
from shadowloop.sdk.position import Scope, open_scope
from shadowloop.sdk.requests import NO_REQUEST, read_body

UNKNOWN_CLIENT = "a client other than OpenAI's or Anthropic's"

Body = Mapping[str, Any]


def begin_client_call(
    attachment: Attachment,
    as_request: Callable[[], Body],
    as_response: Callable[[Any], Body],
    node: str | None = None,
) -> "ClientCall | None":
    """The two functions give the framework's account, in the shapes of OpenAI chat.

    `as_response` takes the call's result, or its stream's last item. `node` is who is speaking.
    """
    scope = open_scope()
    if scope is None:
        return None
    tap_clients()
    call = ClientCall(scope, attachment, as_request, as_response)
    if node is not None:
        call.span.set_attribute(attributes.NODE, node)
    return call


class ClientCall(ModelCall, TapListener):
    def __init__(
        self,
        scope: Scope,
        attachment: Attachment,
        as_request: Callable[[], Body],
        as_response: Callable[[Any], Body],
    ) -> None:
        super().__init__(scope, NO_REQUEST, None, self._reply_to)
        self._attachment = attachment
        self._as_request = as_request
        self._as_response = as_response
        self._was_sent = False
        self._received = Reply()
        self._last_item: object = None

    @guarded
    def sent(self, provider: str, body: Body) -> None:
        """A framework that retries or falls back sends several requests, and the last counts."""
        self._provider, self._streamed, self._received = provider, None, Reply()
        self.span.set_attribute(attributes.PROVIDER, provider)
        self.revise(read_body(body, self._run.memo))
        self._was_sent = True

    @guarded
    def received(self, response: object) -> None:
        self._received = read_provider_reply(response)

    def received_chunk(self, chunk: object) -> None:
        super().add_item(chunk)

    def add_item(self, item: object) -> None:
        if self._last_item is None and self._streamed is None:
            waited_s = time.monotonic() - self._started
            self.span.set_attribute(attributes.TIME_TO_FIRST_CHUNK, waited_s)
        self._last_item = item

    def record(self, result: object, status: Status) -> None:
        if not self._was_sent and not self._delegated:
            self._take_frameworks_request()
        self._attachment.offer(self._request.tools)
        super().record(self._last_item if result is None else result, status)

    @guarded
    def _take_frameworks_request(self) -> None:
        request = read_body(self._as_request(), self._run.memo)
        self.revise(request._replace(unrecorded=(UNKNOWN_CLIENT,)))

    def _reply_to(self, result: object) -> Reply:
        if self._received.message is not None or result is None:
            return self._received
        return chat.read_reply(self._as_response(result))


def tool_request(call_id: str | None, name: str, arguments: object) -> Body:
    return {"id": call_id, "function": {"name": name, "arguments": arguments}}
