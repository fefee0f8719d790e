"""Records one call of a model."""

import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from opentelemetry import trace

from shadowloop.formats import apis, genai
from shadowloop.formats.streaming import StreamedReply
from shadowloop.formats.usage import parse_usd, usage_attributes, usd_in_headers, with_stated_usd
from shadowloop.formats.values import fields, valid_text
from shadowloop.records import attributes
from shadowloop.records.messages import PromptView, Reply, ToolRequest
from shadowloop.records.runs import Status, Step
from shadowloop.sdk.breaker import BreakerTripped
from shadowloop.sdk.errors import never_raises, warn_once
from shadowloop.sdk.settings import settings
from shadowloop.sdk.tracing.interceptor import current_interceptor
from shadowloop.sdk.tracing.refusals import MODEL
from shadowloop.sdk.tracing.requests import ModelRequest
from shadowloop.sdk.tracing.run import Scope, child_span
from shadowloop.sdk.tracing.snapshots import prompt_json
from shadowloop.sdk.tracing.spans import BaseSpan


class OpenModelCall(BaseSpan):
    """A model call in progress. It begins a step, unless the caller is already inside one."""

    _delegated = False
    """Whether a model call inside this one, such as a wrapped client, reports the reply."""

    def __init__(
        self,
        scope: Scope,
        request: ModelRequest,
        provider: str | None,
        read_reply: Callable[[Any], Reply] | None = None,
    ) -> None:
        """Begin the call. `read_reply` parses a result that is not in a provider's own format."""
        self._read_reply = read_reply or read_provider_reply
        self._interceptor = current_interceptor()
        self._started_ns = time.time_ns()
        run = self._run = scope.run
        if scope.step is not None and not scope.in_tool:
            run.raise_if_tripped(MODEL)
            self._step = scope.step
        else:
            self._step = run.open_step()
        self._in_tool = scope.in_tool
        outer_request = scope.model_call.delegate() if scope.model_call else None
        self._provider = provider
        self._streamed: StreamedReply | None = None
        self._announced = 0
        self._started = time.monotonic()
        self._set_request(request, outer_request)

        span_attributes = {attributes.OPERATION: "chat", **request.span_attributes()}
        if provider:
            span_attributes[attributes.PROVIDER] = provider
        span = child_span(
            _span_name(request), trace.SpanKind.CLIENT, scope, self._step, span_attributes
        )
        super().__init__(span, Scope(run, self._step, model_call=self))
        self._record_request()

    @property
    def trip(self) -> BreakerTripped | None:
        """The trip of this call's run, or of a run around it."""
        return self._run.stopped_by

    @property
    def records_client_request(self) -> bool:
        """Whether it records a client's own request and response, not a function around them."""
        return self._provider is not None or self._read_reply is not read_provider_reply

    @property
    def node(self) -> str | None:
        return self._request.link_attributes.get(attributes.NODE)

    def delegate(self) -> ModelRequest:
        """Leave the reply to a model call inside this one, and return this call's request."""
        self._delegated = True
        return self._request

    def revise(self, request: ModelRequest) -> None:
        """Replace the request, for a call that had to begin before its request was known."""
        self._set_request(request, self._request)
        self.span.update_name(_span_name(request))
        self.span.set_attributes(request.span_attributes())
        self._record_request()

    def is_stream(self, result: object) -> bool:
        return isinstance(result, (Iterator, AsyncIterator))

    @never_raises
    def add_item(self, item: object) -> None:
        if self._delegated:
            return
        if self._streamed is None:
            self._streamed = StreamedReply()
            self._run.unfinished_replies.add(self._announce_complete_requests)
            waited_s = time.monotonic() - self._started
            self.span.set_attribute(attributes.TIME_TO_FIRST_CHUNK, waited_s)
        self._streamed.add(item)

    def record(self, result: object, status: Status) -> None:
        self._step.last_active_ns = time.time_ns()
        self._run.unfinished_replies.discard(self._announce_complete_requests)
        if self._delegated:
            return
        reply = self._streamed.reply if self._streamed else self._read_reply(result)
        if reply.message is None and status == "ok":
            warn_once("shadowloop cannot read a model's reply of type %s.", type(result).__name__)
        if self._interceptor:
            self._interceptor.model_answered(self._request, reply, self._provider, self._started_ns)
        if breaker := self._run.breaker:
            step = self._as_step(reply, priced=breaker.max_cost_usd is not None)
            self._run.check_breaker(lambda monitor: monitor.on_reply(step))
        if (decision := reply.message) and not self._in_tool and self._run.is_guarded:
            self._run.with_guard(lambda guard: guard.on_decision(self._step.number, decision))
        self._announce(reply.message.requests if reply.message else ())
        self.set_content_attributes(self._reply_attributes(reply))

    def _set_request(self, request: ModelRequest, replaces: ModelRequest | None) -> None:
        self._request = request
        self._prompt = PromptView((), request.messages, len(request.messages), None)
        if self._interceptor and not self._delegated:
            self._interceptor.model_asked(request, replaces)
        if not self._in_tool:
            self._run.on_prompt(self._prompt)
        if not self._in_tool and self._run.is_guarded:
            node = self.node, bool(request.tools)
            self._run.with_guard(
                lambda guard: guard.on_prompt(self._step.number, request.messages, node)
            )
        self._forget_answered_requests()
        if request.tools:
            self._run.offer_tools(request.tools)

    def _as_step(self, reply: Reply, *, priced: bool) -> Step:
        usage = reply.usage
        return Step(
            number=self._step.number,
            step_id="",
            model=self._request.model or reply.model,
            usage=usage,
            context_tokens=(usage.input_tokens if usage else None)
            or self._request.estimate_tokens(),
            offers_tools=bool(self._request.tools),
            in_tool=self._in_tool,
            finish_reason=reply.finish_reason,
            cost_usd=self._cost_usd(reply) if priced and (usage or reply.message) else None,
            decision=reply.message,
            prompt_view=self._prompt,
        )

    @never_raises
    def _cost_usd(self, reply: Reply) -> float | None:
        # Imported here because it loads every price, which only `max_cost_usd` needs.
        from shadowloop.rules.prices import PriceList

        models = reply.model, self._request.model
        prices = PriceList(settings.prices)
        cost = prices.cost_usd(
            reply.usage, *models, time_ns=time.time_ns(), provider=self._provider
        )
        if cost is not None:
            return cost
        if reply.usage and (
            cost := prices.estimated_usd(
                reply.usage, *models, time_ns=time.time_ns(), provider=self._provider
            )
        ):
            warn_once(
                "max_cost_usd counts a call of %s at the standard rates: "
                "the price of its service tier or of its hosted tools is unknown.",
                self._request.model or reply.model,
            )
            return cost
        warn_once(
            "max_cost_usd does not count a call of %s: its price or its usage is unknown.",
            self._request.model or reply.model or "a model",
        )
        return None

    @never_raises
    def _record_request(self) -> None:
        if self.records_content:
            self.set_content_attributes(self._request.content_attributes())

    def _forget_answered_requests(self) -> None:
        """Drop the open requests whose results are already in this prompt.

        The application answered them itself, so they must not be matched to a later tool call.
        """
        run = self._run
        with run.lock:
            if run.open_requests:
                messages = self._request.messages
                answered = {result.id for message in messages for result in message.results}
                waiting = [
                    pending for pending in run.open_requests if pending.request.id not in answered
                ]
                run.open_requests.clear()
                run.open_requests.extend(waiting)

    def _announce_complete_requests(self) -> None:
        self._announce(self._streamed.whole_requests if self._streamed else ())

    def _announce(self, requests: Sequence[ToolRequest]) -> None:
        """Pass the reply's new tool requests to the run and to the interceptor."""
        with self._run.lock:
            new, continues = requests[self._announced :], self._announced > 0
            if not new:
                return
            self._announced += len(new)
            if self._interceptor:
                for request in new:
                    self._interceptor.tool_chosen(request, while_streaming=not self.ended)
            self._run.on_tool_requests(
                self._step, new, self._prompt, in_tool=self._in_tool, continues=continues
            )

    def _reply_attributes(self, reply: Reply) -> dict[str, Any]:
        span_attributes: dict[str, Any] = {
            attributes.RESPONSE_MODEL: reply.model and valid_text(reply.model),
            attributes.RESPONSE_ID: reply.id and valid_text(reply.id),
            attributes.FINISH_REASONS: (reply.finish_reason,) if reply.finish_reason else None,
            **usage_attributes(reply.usage),
        }
        if reply.message is not None and self.records_content:
            output = {**genai.dump_message(reply.message), "finish_reason": reply.finish_reason}
            span_attributes[attributes.OUTPUT_MESSAGES], cut = prompt_json([output])
            span_attributes[attributes.CUT] = cut or None
        return {name: value for name, value in span_attributes.items() if value is not None}


def _span_name(request: ModelRequest) -> str:
    return f"chat {request.model}" if request.model else "chat"


def read_provider_reply(result: object) -> Reply:
    """Parse a response, or its message, in the format of any API."""
    # The clients' `with_raw_response` methods return the HTTP response, already read.
    response = fields(result).get("http_response")
    body = response.json() if response is not None and response.is_closed else result
    reply = apis.parse_response(body)
    if response is not None:
        stated_usd = usd_in_headers(response.headers)
    else:
        # LiteLLM's own client keeps the cost beside the response, and 0 if it has no price.
        private = fields(getattr(result, "__pydantic_private__", None) or result)
        hidden = fields(private.get("_hidden_params"))
        stated_usd = (
            0.0 if hidden.get("cache_hit") else parse_usd(hidden.get("response_cost")) or None
        )
    if stated_usd is None or (stated_usd and reply.usage and reply.usage.stated_usd is not None):
        return reply
    return replace(reply, usage=with_stated_usd(reply.usage, stated_usd))
