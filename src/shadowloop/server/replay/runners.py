"""Choosing a candidate's runner for replay, and the tool loop for one that is only a model."""

import asyncio
import contextlib
from dataclasses import replace

from shadowloop.formats import apis, chat
from shadowloop.formats.values import json_text
from shadowloop.records.errors import InputError
from shadowloop.records.messages import Message, Prompt, Text, ToolRequest, ToolResult
from shadowloop.rules.prices import PriceList
from shadowloop.sdk.candidate.protocol import TurnRequest, TurnResult
from shadowloop.sdk.candidate.tool_replay import ToolReplayer, TurnOver
from shadowloop.sdk.tracing.interceptor import ToolInvocation, ToolOutcome
from shadowloop.sdk.tracing.requests import RequestMemo, read_body
from shadowloop.sdk.tracing.tools import parse_arguments
from shadowloop.server.analytics.notes import usual_model
from shadowloop.server.candidates.model_client import PricedAttempt, PricedEndpoint
from shadowloop.server.candidates.prompt_edits import TextNotFound, edit_prompt
from shadowloop.server.candidates.prompt_variation import Variation
from shadowloop.server.candidates.questions import ModelQuestion
from shadowloop.server.candidates.runners import CandidateRunner, agent_runner
from shadowloop.server.config.candidates import AS_RECORDED, Candidate
from shadowloop.server.config.root import Config
from shadowloop.server.facts.replays import EMPTY_REPLY
from shadowloop.server.facts.suites import Suite
from shadowloop.server.pipeline.warehouse import Warehouse


def with_model(name: str, candidate: Candidate, warehouse: Warehouse, agent: str) -> Candidate:
    """Return the candidate, with the reference's usual model if it only changes the prompt."""
    if candidate.model != AS_RECORDED:
        return candidate
    if (model := usual_model(warehouse, agent)) is None:
        raise InputError(
            f'candidate "{name}" needs a `model`, since the store has none recorded for "{agent}"'
        )
    return candidate.model_copy(update={"model": model})


def check_against_suite(name: str, candidate: Candidate, suite: Suite) -> None:
    """Raise `InputError` if the candidate's prompt does not fit the suite's cases."""
    texts = list(dict.fromkeys(case.instructions or "" for case in suite.cases))
    if candidate.needs_constant_prompt and len(texts) > 1:
        raise InputError(f'candidate "{name}": {Variation(*texts[:2]).refusal()}')
    problems = []
    for text in texts:
        try:
            edit_prompt(Prompt((Message("system", (Text(text),)),)), candidate)
        except TextNotFound as error:
            problems.append(error)
    if problems and len(problems) == len(texts):
        raise InputError(f'candidate "{name}": {problems[0]}')


def runner_for(
    candidate: Candidate, config: Config, *, shared_process: bool = False
) -> CandidateRunner:
    """Return the runner for any candidate. Raises `InputError` if it cannot run as configured."""
    if candidate.model:
        return ModelLoop(candidate, config)
    return agent_runner(candidate, shared_process=shared_process)


class ModelLoop:
    """A runner that makes an agent of a model, by answering its tool calls from the recording.

    It has no tools of its own, so nothing here can run one.
    """

    def __init__(self, candidate: Candidate, config: Config) -> None:
        self._candidate = candidate
        self._endpoint = PricedEndpoint(candidate, PriceList(config.prices), budget=None)

    async def prepare(self) -> None:
        """An endpoint needs nothing started."""

    async def close(self) -> None:
        await self._endpoint.close()

    async def play(self, request: TurnRequest) -> TurnResult:
        # A model is shown only text, so the user's own errors need not be imported here.
        faults = tuple(replace(fault, error=None) for fault in request.faults)
        replayer = ToolReplayer(request.model_copy(update={"faults": faults}))
        attempts: list[PricedAttempt] = []
        with contextlib.suppress(TurnOver):
            await self._loop(replayer, request, attempts)
        # The endpoint has also counted the attempts that gave no reply.
        charge = {
            "charged_usd": sum(priced.charged_usd for priced in attempts),
            "is_estimate": any(priced.is_estimate for priced in attempts),
        }
        return replayer.build_result().model_copy(update=charge)

    async def _loop(
        self, replayer: ToolReplayer, request: TurnRequest, attempts: list[PricedAttempt]
    ) -> None:
        system = (
            [{"role": "system", "content": request.instructions}] if request.instructions else []
        )
        opening = [*system, *request.history, {"role": "user", "content": request.message}]
        messages, memo = [*map(chat.parse_message, opening)], RequestMemo()
        while True:
            # Most providers cache a growing history by themselves, so the others are told to.
            tools = json_text(request.tools) if request.tools else None
            prompt = Prompt(tuple(messages), tools, was_cached=True)
            try:
                prompt = edit_prompt(prompt, self._candidate)
            except TextNotFound as error:
                replayer.stop("skipped", str(error))
            question = ModelQuestion(prompt, self._candidate.model or "")
            model_request = read_body(
                apis.dump_request("chat", question.prompt, question.model).body, memo
            )
            if max_tokens := question.max_output_tokens(self._candidate):
                model_request = model_request._replace(parameters={"max_tokens": max_tokens})
            replayer.model_asked(model_request)
            attempts.append(await self._endpoint.ask(question, None))
            attempt = attempts[-1].attempt
            reply = attempt.reply
            if reply is None or reply.message is None:
                replayer.model_failed(model_request)
                replayer.stop("failed", attempt.error)
            replayer.model_answered(model_request, reply, self._endpoint.url, attempt.started_ns)
            if reason := attempts[-1].skipped:
                replayer.stop("skipped", reason)
            if not reply.message.requests:
                # Whether it may be silent after a call is for grading to say.
                is_empty = not reply.message.text.strip() and len(messages) == len(opening)
                replayer.stop(*(("failed", EMPTY_REPLY) if is_empty else ("answered", None)))
            messages.append(reply.message)
            for tool_request in reply.message.requests:
                replayer.tool_chosen(tool_request, while_streaming=False)
            for tool_request in reply.message.requests:
                result = await _call_tool(replayer, tool_request)
                messages.append(Message("tool", (ToolResult(tool_request.id, result),)))


async def _call_tool(replayer: ToolReplayer, tool_request: ToolRequest) -> str:
    """Return the text that the model is shown as the result of its call."""
    arguments = parse_arguments(tool_request.arguments)
    rejection = ValueError("the arguments are no JSON object") if arguments is None else None
    answer = replayer.tool_called(
        ToolInvocation(tool_request.name, arguments or {}, takes_text=True, rejection=rejection)
    )
    assert isinstance(answer, ToolOutcome), "only a live read is let run, and a model has none"
    await asyncio.sleep(answer.delay_s)
    return answer.text or (f"{type(answer.error).__name__}: {answer.error}" if answer.error else "")
