"""`agent`, `model` and `tool`: the three marks that turn a loop into spans."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, overload

from shadowloop.records import attributes
from shadowloop.sdk.activity import Activity
from shadowloop.sdk.boundary import guarded, warn_once
from shadowloop.sdk.breaker import Breaker
from shadowloop.sdk.interceptor import Asked, Interception
from shadowloop.sdk.model_call import ModelCall
from shadowloop.sdk.position import carry_into_thread_pools, current_scope, open_scope
from shadowloop.sdk.requests import NO_REQUEST, RequestReader
from shadowloop.sdk.run import AgentDefinition, OpenRun, declared_effects
from shadowloop.sdk.tool_breaker import ToolBreaker
from shadowloop.sdk.tool_call import (
    EFFECTS,
    NO_STAND_IN,
    EffectRule,
    ToolCall,
    ToolDefinition,
    UnrecordedToolCall,
    claim_request,
)
from shadowloop.sdk.wrapping import wrap

F = TypeVar("F", bound=Callable[..., Any])

_CLIENT_LIBRARIES = ("openai", "anthropic")


@overload
def agent(
    function: F,
    /,
    *,
    name: str | None = None,
    version: str | None = None,
    breaker: Breaker | None = None,
) -> F: ...
@overload
def agent(
    *, name: str | None = None, version: str | None = None, breaker: Breaker | None = None
) -> Callable[[F], F]: ...
def agent(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    version: str | None = None,
    breaker: Breaker | None = None,
) -> Any:
    """Record each call as a run, which lasts until any stream that it returns is closed.

    Without a `breaker` the function behaves as if undecorated.
    """
    check_breaker(breaker)

    def decorate(function: Callable[..., Any]) -> Any:
        carry_into_thread_pools()
        version_name = None if version is None else str(version)
        definition = AgentDefinition(name or _name_of(function), version_name, breaker)
        return wrap(function, lambda args, kwargs: OpenRun(definition))

    return _now_or_later(decorate, function)


@overload
def model(
    function: F,
    /,
    *,
    name: str | None = None,
    tools: Sequence[Any] | None = None,
    node: str | None = None,
) -> F: ...
@overload
def model(
    *, name: str | None = None, tools: Sequence[Any] | None = None, node: str | None = None
) -> Callable[[F], F]: ...
def model(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    tools: Sequence[Any] | None = None,
    node: str | None = None,
) -> Any:
    """Record each call as a model call that opens a step.

    The function takes an OpenAI chat, OpenAI Responses or Anthropic request, and returns the
    response, its message or a stream. `name` and `tools` supply the model and the tool schemas
    where they are not arguments. `node` names these calls, for a candidate's `only_nodes`.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        read = guarded(RequestReader.read)
        reader = RequestReader(function, {"model": name, "tools": tools, attributes.NODE: node})
        library = str(getattr(getattr(function, "func", function), "__module__", "")).split(".")[0]
        provider = library if library in _CLIENT_LIBRARIES else None

        def begin(args: Sequence[Any], kwargs: Mapping[str, Any]) -> ModelCall | None:
            scope = open_scope()
            if scope is None:
                warn_outside_run(_name_of(function))
                return None
            request = read(reader, args, kwargs, scope.run.memo)
            return ModelCall(scope, request or NO_REQUEST, provider)

        return wrap(function, begin)

    return _now_or_later(decorate, function)


@overload
def tool(
    function: F,
    /,
    *,
    name: str | None = None,
    effect: EffectRule = None,
    breaker: ToolBreaker | None = None,
    stand_in: Any = NO_STAND_IN,
) -> F: ...
@overload
def tool(
    *,
    name: str | None = None,
    effect: EffectRule = None,
    breaker: ToolBreaker | None = None,
    stand_in: Any = NO_STAND_IN,
) -> Callable[[F], F]: ...
def tool(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    effect: EffectRule = None,
    breaker: ToolBreaker | None = None,
    stand_in: Any = NO_STAND_IN,
) -> Any:
    """Record each call as a tool call. `name` is what the model calls the tool.

    `effect` is "read", "write" or "handoff", or a function of the chosen arguments that returns
    one of them. A tool that neither this nor the configuration classes is a write.

    With a `breaker`, a tool that keeps failing raises `ToolUnavailable` for a while, unexecuted.

    In a shadow, a write that the reference did not make is answered with `stand_in`: a value, or
    a function of the chosen arguments. Without one, such a write ends the turn.
    """
    if breaker is not None and not isinstance(breaker, ToolBreaker):
        raise TypeError(f"a tool's breaker must be a sl.ToolBreaker(), not {breaker!r}")
    check_effect(effect)

    def decorate(function: Callable[..., Any]) -> Any:
        definition = ToolDefinition(function, name or _name_of(function), effect, breaker, stand_in)
        if isinstance(effect, str):
            declared_effects[definition.name] = effect

        def begin(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Activity | None:
            scope = current_scope.get()
            if scope and scope.tool_call and scope.tool_call.adopt(definition):
                return UnrecordedToolCall(scope, definition) if breaker else None
            passed = definition.bind(args, kwargs)
            claimed = claim_request(scope, definition.name, passed) if scope else None
            # Work that outlives its run is the run's only if its model asked for it.
            if scope is None or (scope.run.ended and claimed is None):
                warn_outside_run(definition.name)
                return UnrecordedToolCall(scope, definition) if breaker else None
            return ToolCall(scope, definition, passed, claimed)

        def ask(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Asked:
            return Asked(definition.name, definition.bind(args, kwargs), definition)

        return wrap(function, begin, Interception(function, ask, tool=definition.name))

    return _now_or_later(decorate, function)


def check_breaker(breaker: object) -> None:
    if breaker is not None and not isinstance(breaker, Breaker):
        raise TypeError(f"breaker must be a Breaker, as in breaker=sl.Breaker(), not {breaker!r}")


def check_effect(effect: object) -> None:
    if effect is not None and not callable(effect) and effect not in EFFECTS:
        raise ValueError(
            f"effect must be one of {', '.join(EFFECTS)} or a function, not {effect!r}"
        )


def warn_outside_run(what: str) -> None:
    warn_once(
        "%s was called outside any run, so it works but is not recorded. "
        "Put @shadowloop.agent on the function that holds the loop.",
        what,
    )


def _now_or_later(decorate: Callable[[Any], Any], function: object) -> Any:
    if function is None:
        return decorate
    if isinstance(function, (staticmethod, classmethod)):
        return type(function)(decorate(function.__func__))
    if not callable(function):
        raise TypeError(f"expected a function; to give a name, write name={function!r}")
    return decorate(function)


def _name_of(function: object) -> str:
    function = getattr(function, "func", function)  # through a functools.partial
    return getattr(function, "__name__", type(function).__name__)
