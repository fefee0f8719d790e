"""The decorator `model`, and how it tells the clients' methods from a user's own function."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

from shadowloop.records import attributes
from shadowloop.sdk import gemini_client
from shadowloop.sdk.decorators import F, apply_decorator, name_of, warn_outside_run, wrap
from shadowloop.sdk.errors import never_raises
from shadowloop.sdk.tracing.model_call import OpenModelCall
from shadowloop.sdk.tracing.requests import NO_REQUEST, RequestReader
from shadowloop.sdk.tracing.run import open_scope
from shadowloop.sdk.tracing.spans import BaseSpan

BEDROCK = "aws.bedrock"

# The provider of each client library. Those of AWS make all their methods in `botocore`.
_PROVIDERS = {"openai": "openai", "anthropic": "anthropic", "botocore": BEDROCK}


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
    """Wrap a function that calls a model, so that each call is recorded and begins a step.

    The function takes an OpenAI chat, OpenAI Responses, Anthropic, Gemini or Bedrock Converse
    request, and returns the response, its message or a stream. It may be a client's method or your
    own function, sync or async. Outside a run it works, but is not recorded.

    Args:
        name: The model's name, for a function that has no `model` argument.
        tools: The tool schemas, for a function that has no `tools` argument.
        node: A label for these calls, such as "planner". A candidate's `only_nodes` selects by it.

    Example:
        chat = sl.model(openai.OpenAI().chat.completions.create)
        response = chat(model=MODEL, messages=history, tools=schemas)
    """

    def decorate(function: Callable[..., Any]) -> Any:
        read = never_raises(RequestReader.read)
        module = str(getattr(getattr(function, "func", function), "__module__", ""))
        provider = _PROVIDERS.get(module.partition(".")[0])
        is_gemini = module in (f"{gemini_client.PACKAGE}.models", f"{gemini_client.PACKAGE}.chats")
        given: dict[str, Any] = {"model": name, "tools": tools, attributes.NODE: node}
        if provider == BEDROCK and name_of(function) == "converse_stream":
            given["stream"] = True
        reader = RequestReader(function, given, provider)

        def begin(args: Sequence[Any], kwargs: Mapping[str, Any]) -> BaseSpan | None:
            scope = open_scope()
            if scope is None:
                warn_outside_run(name_of(function))
                return None
            # A user's own function may call that client too.
            if not provider and gemini_client.patch_client_if_loaded() and is_gemini:
                return gemini_client.GeminiClientCall(scope, node)
            request = read(reader, args, kwargs, scope.run.memo)
            return OpenModelCall(scope, request or NO_REQUEST, provider)

        return wrap(function, begin)

    return apply_decorator(decorate, function)
