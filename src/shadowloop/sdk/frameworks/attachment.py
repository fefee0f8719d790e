"""What `attach` was told, and the runs, model calls and tool calls that a framework opens by it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Self

from shadowloop.records import attributes
from shadowloop.records.messages import Reply
from shadowloop.records.runs import Effect
from shadowloop.sdk.breaker import Breaker
from shadowloop.sdk.model_call import ModelCall
from shadowloop.sdk.position import open_scope
from shadowloop.sdk.requests import Request
from shadowloop.sdk.run import AgentDefinition, OpenRun, declared_effects
from shadowloop.sdk.tool_call import EffectRule, ToolCall, ToolDefinition, claim_request


@dataclass(frozen=True)
class Options:
    name: str | None
    version: str | None
    breaker: Breaker | None
    effects: Mapping[str, EffectRule]


class Attachment:
    """Each `begin_` method raises `BreakerTripped` to refuse, and gives None to record nothing."""

    def __init__(self, options: Options, own_name: str) -> None:
        """`own_name` is what the framework calls the agent."""
        self._options = options
        self._agent = AgentDefinition(options.name or own_name, options.version, options.breaker)
        self._tools: dict[str, ToolDefinition] = {}
        self._assumed: set[str] = set()

    def __deepcopy__(self, memo: object) -> Self:
        """Copies of an agent share its breaker, whose hook may hold a client or a lock."""
        return self

    def begin_run(self) -> OpenRun | None:
        """An agent attached with nothing to say of its runs is part of the run that calls it."""
        options, scope = self._options, open_scope()
        is_plain = options.name is None and options.version is None and options.breaker is None
        if is_plain and scope is not None and not scope.in_tool:
            scope.run.span.set_attribute(attributes.ATTACHED, True)
            return None
        run = OpenRun(self._agent)
        run.span.set_attribute(attributes.ATTACHED, True)
        return run

    def begin_model_call(
        self, request: Request, provider: str | None, read_reply: Callable[[Any], Reply]
    ) -> ModelCall | None:
        scope = open_scope()
        if scope is None:
            return None
        self.offer(request.tools)
        return ModelCall(scope, request, provider, read_reply)

    def begin_tool_call(self, name: str, arguments: Mapping[str, Any]) -> ToolCall | None:
        scope = open_scope()
        if scope is None:
            return None
        claimed = claim_request(scope, name, arguments)
        return ToolCall(scope, self._tool(name), arguments, claimed)

    def offer(self, tools: Iterable[Mapping[str, Any]]) -> None:
        """Declare the effects of the tools in a request, which a candidate may choose too."""
        for offered in tools:
            self._tool(offered["name"])

    def assume(self, name: str, effect: Effect) -> None:
        """Class one of the framework's own tools. Only its exact name in `effects` overrules it."""
        if name not in self._assumed:
            self._assumed.add(name)
            self._tools.pop(name, None)  # a request may have offered it before it was recognised
            self._tool(name, effect)

    def _tool(self, name: str, assumed: Effect | None = None) -> ToolDefinition:
        if name not in self._tools:
            effects = self._options.effects
            matching = (rule for pattern, rule in effects.items() if fnmatchcase(name, pattern))
            effect = effects.get(name) or assumed or next(matching, None)
            if isinstance(effect, str):
                declared_effects[name] = effect
            self._tools[name] = ToolDefinition(None, name, effect, None)
        return self._tools[name]
