"""`doctor --endpoints`: one small call to each configured model, and the fix for a failure."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from shadowloop.formats.values import json_text
from shadowloop.records.errors import InputError
from shadowloop.records.messages import Api, Prompt
from shadowloop.records.runs import Step
from shadowloop.records.tables import origin
from shadowloop.server.candidates.endpoint import EndpointAttempt, ModelEndpoint
from shadowloop.server.candidates.model_client import is_same_model
from shadowloop.server.candidates.questions import ModelQuestion
from shadowloop.server.candidates.retries import ProviderFailure
from shadowloop.server.config.candidates import AS_RECORDED, Candidate, EndpointSettings
from shadowloop.server.config.providers import OPENAI, default_provider
from shadowloop.server.config.root import AgentConfig, Config

_TOOL = {
    "type": "function",
    "name": "get_time",
    "description": "Returns the time in a time zone.",
    "parameters": {"type": "object", "properties": {"zone": {"type": "string"}}},
}
# These refer to the recorded step's own tools and task.
_NOT_REPEATED = ("tool_choice", "response_format")
_NO_SUCH_MODEL = re.compile(r"model identifier is invalid|(?:invalid|unknown) model", re.IGNORECASE)
_CALLS_PER_HOST = 4  # A burst could meet a rate limit, or overwhelm a local server.


@dataclass(frozen=True, kw_only=True)
class EndpointCheck:
    """The result of one call. It worked if it has no `problem`."""

    agent: str
    title: str
    model: str
    host: str | None = None
    api: Api | None = None
    seconds: float | None = None
    left_out: tuple[str, ...] = ()
    problem: str | None = None
    fix: str | None = None


def check_endpoints(config: Config, newest_steps: Mapping[str, Step]) -> list[EndpointCheck]:
    """Ask each model in the configuration one small question.

    A candidate or a control is asked with a tool, and with the API and the settings of its agent's
    newest step, so that it fails where shadowing would. Until an agent has a step, nothing tells
    which model its default control is.
    """

    slots: dict[object, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_CALLS_PER_HOST))

    async def check(agent: str, title: str, settings: EndpointSettings) -> EndpointCheck:
        async with slots[origin(settings.base_url)]:
            return await _check(agent, title, settings, newest_steps.get(agent))

    async def check_all() -> list[EndpointCheck]:
        checks = [
            check(agent, title, settings)
            for agent in dict.fromkeys([*config.agents, *newest_steps])
            for title, settings in _endpoints(config.agent(agent))
            if settings.model != AS_RECORDED or agent in newest_steps
        ]
        return await asyncio.gather(*checks)

    return asyncio.run(check_all())


def _endpoints(table: AgentConfig) -> Iterator[tuple[str, EndpointSettings]]:
    """Yield each of an agent's tables that names a model, with its title."""
    controls = {control.definition: ("the control", control) for control in table.control}
    for name in table.candidates:
        if control := table.control_for(name):
            controls.setdefault(control.definition, (f"the default control of {name}", control))
    titled = (
        *table.candidates.items(),
        *controls.values(),
        ("the judge", table.judge),
        ("the judge of assertions", table.assertions.judged),
        ("the model of stress tests", table.replay.stress.model),
    )
    return ((title, settings) for title, settings in titled if settings and settings.model)


async def _check(
    agent: str, title: str, settings: EndpointSettings, step: Step | None
) -> EndpointCheck:
    is_recorded_model = settings.model == AS_RECORDED
    model = (step.model if step and is_recorded_model else settings.model) or ""
    check = EndpointCheck(agent=agent, title=title, model=model)
    try:
        endpoint = ModelEndpoint(settings)
    except InputError as error:
        problem, _, advice = str(error).partition("; ")
        return replace(check, problem=problem, fix=advice or None)
    try:
        attempt, failure = await endpoint.send(_question(model, settings, step))
    finally:
        await endpoint.close()
    seconds = (attempt.ended_ns - attempt.started_ns) / 1e9
    check = replace(
        check, host=endpoint.host, api=attempt.api, seconds=seconds, left_out=attempt.left_out
    )
    if failure:
        is_missing = is_recorded_model and (
            attempt.status == 404 or _NO_SUCH_MODEL.search(failure.reason)
        )
        fix = _control_fix(model) if is_missing else _fix(attempt, failure)
        return replace(check, problem=failure.reason, fix=fix)
    answered = attempt.reply.model if attempt.reply else None
    if is_recorded_model and answered and not is_same_model(model, answered):
        problem = f'"{answered[:100]}" answered in its place'
        return replace(check, problem=problem, fix=_control_fix(model))
    return check


def _control_fix(model: str) -> str:
    provider = default_provider(None, model)
    control = "true" if provider is OPENAI else f'{{ api = "{provider.apis[0]}" }}'
    return (
        f"in the agent's table, set control = {control} to ask {provider.name}, or give control "
        "the base_url and api_key_env of another endpoint that has this model"
    )


def _question(model: str, settings: EndpointSettings, step: Step | None) -> ModelQuestion:
    prompt = ModelQuestion(Prompt(()), model).probe().prompt
    if isinstance(settings, Candidate):
        recorded = step.prompt if step and step.prompt else Prompt((), tools="unknown")
        prompt = replace(
            prompt,
            tools=json_text([_TOOL]) if recorded.tools else None,
            parameters={
                name: value
                for name, value in recorded.parameters.items()
                if name not in _NOT_REPEATED
            },
            api=recorded.api,
            extras=recorded.extras,
        )
    return ModelQuestion(prompt, model)


def _fix(attempt: EndpointAttempt, failure: ProviderFailure) -> str | None:
    """Return what to change after a failure, unless its reason already says so."""
    if "drop_parameters" in failure.reason or "base_url" in failure.reason:
        return None
    if failure.cause == "account":
        return "check the key that api_key_env names, and the account's credit and permissions"
    if failure.cause == "rate_limit":
        return "wait and try again; if it lasts, ask the provider for a higher limit"
    if attempt.status in (404, 405, 501):
        return "check model, base_url and api"
    if failure.cause == "request":
        return "check model, api and parameters, and that the model can call tools"
    if attempt.status:
        return "try again, since the provider has a fault of its own"
    if failure.reason.startswith("no answer"):
        return "check base_url and any proxy, or raise timeout_s"
    return "check base_url and api, and that the server is running"
