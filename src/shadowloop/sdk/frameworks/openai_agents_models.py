"""The model calls of an attached run of the Agents SDK.

OpenAI's two models are recorded where their request is complete, as it goes to the client. Any
other `Model` is recorded by what it is given.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from agents import Agent, Handoff, Model, OpenAIChatCompletionsModel, OpenAIResponsesModel
from agents.models.openai_responses import Converter, OpenAIResponsesWSModel
from agents.run_internal import run_loop

from shadowloop.records.formats import responses
from shadowloop.records.formats.values import fields
from shadowloop.records.messages import Reply
from shadowloop.sdk.activity import Activity
from shadowloop.sdk.boundary import guarded
from shadowloop.sdk.frameworks.openai_agents_run import RunnerCall
from shadowloop.sdk.frameworks.patches import Patch, recorded_by
from shadowloop.sdk.frameworks.relay import Relay
from shadowloop.sdk.model_call import ModelCall
from shadowloop.sdk.position import current_scope
from shadowloop.sdk.requests import Request, named, read_body
from shadowloop.sdk.wrapping import wrap

_MODEL_ARGUMENTS = (
    "system_instructions",
    "input",
    "model_settings",
    "tools",
    "output_schema",
    "handoffs",
)


def _begin(
    build_request: Callable[[], Mapping[str, Any]],
    provider: str | None = "openai",
    read_reply: Callable[[Any], Reply] | None = None,
) -> ModelCall | None:
    run = RunnerCall.current()
    if run is None:
        return None
    return run.begin_model_call(_read(build_request), provider, read_reply, run.speaker)


@guarded
def _read(build_request: Callable[[], Mapping[str, Any]]) -> Request | None:
    scope = current_scope.get()
    return read_body(build_request(), scope.run.memo) if scope else None


class _Tapped:
    """An OpenAI client, or a part of one, whose `create` methods are recorded."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._target, name)
        if name == "create":
            return wrap(member, lambda args, request: _begin(lambda: request))
        return _Tapped(member) if name in ("chat", "completions", "responses") else member

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._target.__class__


def _tapping(get_client: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(get_client)
    def get_tapped_client(model: Any) -> Any:
        client = get_client(model)
        is_tapped = RunnerCall.current() and not isinstance(model, OpenAIResponsesWSModel)
        return _Tapped(client) if is_tapped else client

    return get_tapped_client


def _begin_fetch(args: Sequence[Any], kwargs: Mapping[str, Any]) -> ModelCall | None:
    """A Responses stream, and any call over a WebSocket, goes round the client's `create`."""
    model = args[0]
    if not kwargs.get("stream") and not isinstance(model, OpenAIResponsesWSModel):
        return None
    return _begin(lambda: model._build_response_create_kwargs(*args[1:], **kwargs))


class _OtherStream(Relay):
    inner: ModelCall

    def is_stream(self, result: object) -> bool:
        return self.inner.is_stream(result)

    @guarded
    def add_item(self, item: Any) -> None:
        """A last event that was made from chat chunks has no status to tell a finish reason by."""
        if item.type == "response.completed" and item.response.status is None:
            item = {"type": item.type, "response": {**fields(item.response), "status": "completed"}}
        self.inner.add_item(item)


class _OtherModel:
    """Stands in for a `Model` whose own request cannot be seen, such as LiteLLM's."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.get_response = wrap(model.get_response, self._begin)
        self.stream_response = wrap(
            model.stream_response, functools.partial(self._begin, stream=True)
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def _begin(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], stream: bool = False
    ) -> Activity | None:
        given = named(_MODEL_ARGUMENTS, args, kwargs)
        call = _begin(lambda: self._request(given) | {"stream": stream}, None, _read_model_response)
        return _OtherStream(call) if call and stream else call

    def _request(self, call: Mapping[str, Any]) -> dict[str, Any]:
        """What a Responses model would send."""
        settings = call["model_settings"]
        return {
            **fields(settings),
            "model": getattr(self._model, "model", None),
            "instructions": call["system_instructions"],
            "input": call["input"],
            "tools": Converter.convert_tools(call["tools"], call["handoffs"]).tools,
            "tool_choice": Converter.convert_tool_choice(settings.tool_choice),
            "text": Converter.get_response_format(call["output_schema"]),
            "previous_response_id": call.get("previous_response_id"),
            "conversation": call.get("conversation_id"),
            "prompt": call.get("prompt"),
            **(settings.extra_args or {}),
        }


def _read_model_response(response: Any) -> Reply:
    if response is None:
        return Reply()
    is_reported = response.usage.input_tokens or response.usage.output_tokens
    return responses.read_response(
        {
            "id": response.response_id,
            "status": "completed",
            "output": response.output,
            "usage": response.usage if is_reported else None,
        }
    )


def _noting_the_speaker(get_model: Callable[..., Model]) -> Callable[..., Any]:
    @functools.wraps(get_model)
    def get_recorded_model(agent: Agent[Any], *args: Any, **kwargs: Any) -> Any:
        model = get_model(agent, *args, **kwargs)
        run = RunnerCall.current()
        return (_prepare(run, agent, model) if run else None) or model

    return get_recorded_model


@guarded
def _prepare(run: RunnerCall, agent: Agent[Any], model: Model) -> _OtherModel | None:
    run.speaker = agent.name
    for each in agent.handoffs:
        tool = each.tool_name if isinstance(each, Handoff) else Handoff.default_tool_name(each)
        run.attachment.assume(tool, "handoff")
    # A subclass may go round the patches. Where it does not, the inner of the two records leads.
    if type(model) in (OpenAIChatCompletionsModel, OpenAIResponsesModel, OpenAIResponsesWSModel):
        return None
    # The runner cleans up once after each model object that it has been given.
    if id(model) not in run.stand_ins:
        run.stand_ins[id(model)] = _OtherModel(model)
    stand_in: _OtherModel = run.stand_ins[id(model)]
    return stand_in


PATCHES = (
    Patch(run_loop, "get_model", _noting_the_speaker),
    Patch(OpenAIChatCompletionsModel, "_get_client", _tapping),
    Patch(OpenAIResponsesModel, "_get_client", _tapping),
    Patch(OpenAIResponsesModel, "_fetch_response", recorded_by(_begin_fetch)),
    Patch(OpenAIResponsesWSModel, "_fetch_response", recorded_by(_begin_fetch)),
)
