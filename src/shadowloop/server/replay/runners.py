"""The runners that play a candidate's turns, with a tool loop for one that is only a model."""

import asyncio
import contextlib
from dataclasses import replace

from shadowloop.formats import chat
from shadowloop.formats.values import json_text
from shadowloop.records.messages import Message, Prompt, ToolRequest, ToolResult
from shadowloop.rules.prices import PriceList
from shadowloop.sandbox.workers import SubprocessRunner
from shadowloop.sdk.candidate.protocol import TurnRequest, TurnResult
from shadowloop.sdk.candidate.tool_replay import ToolReplayer, TurnOver
from shadowloop.sdk.tracing.interceptor import ToolInvocation, ToolOutcome
from shadowloop.sdk.tracing.requests import RequestMemo, read_body
from shadowloop.sdk.tracing.tools import parse_arguments
from shadowloop.server.candidates.model_client import PricedAttempt, PricedEndpoint
from shadowloop.server.candidates.requests import request_body
from shadowloop.server.candidates.runners import HttpRunner
from shadowloop.server.config.candidates import Candidate
from shadowloop.server.config.root import Config
from shadowloop.server.facts.replays import EMPTY_REPLY
from shadowloop.server.replay.scenarios import CandidateRunner


class ModelLoop:
    """It has no tools of its own, so nothing here can run one."""

    def __init__(self, candidate: Candidate, config: Config) -> None:
        self._candidate = candidate
        self._endpoint = PricedEndpoint(candidate, PriceList(config.prices), budget=None)

    async def prepare(self) -> None:
        """An endpoint needs nothing started."""

    async def close(self) -> None:
        await self._endpoint.close()

    async def play(self, job: TurnRequest) -> TurnResult:
        # A model is shown only text, so the user's own errors need not be imported here.
        faults = tuple(replace(fault, error=None) for fault in job.faults)
        stage = ToolReplayer(job.model_copy(update={"faults": faults}))
        asked: list[PricedAttempt] = []
        with contextlib.suppress(TurnOver):
            await self._loop(stage, job, asked)
        # The endpoint has also counted the attempts that gave no reply.
        charge = {
            "charged_usd": sum(each.charged_usd for each in asked),
            "is_estimate": any(each.is_estimate for each in asked),
        }
        return stage.build_result().model_copy(update=charge)

    async def _loop(
        self, stage: ToolReplayer, job: TurnRequest, asked: list[PricedAttempt]
    ) -> None:
        system = [{"role": "system", "content": job.instructions}] if job.instructions else []
        opening = [*system, *job.history, {"role": "user", "content": job.message}]
        messages, memo = [*map(chat.parse_message, opening)], RequestMemo()
        while True:
            prompt = Prompt(tuple(messages), json_text(job.tools) if job.tools else None)
            body = request_body(prompt, self._candidate.model or "", self._candidate)
            request = read_body(body, memo)
            stage.model_asked(request)
            asked.append(await self._endpoint.ask(body, request.estimate_tokens()))
            attempt = asked[-1].attempt
            reply = attempt.reply
            if reply is None or reply.message is None:
                stage.model_failed(request)
                stage.stop("failed", attempt.error)
            stage.model_answered(request, reply, self._candidate.base_url, attempt.started_ns)
            if not reply.message.requests:
                # Whether it may be silent after a call is for grading to say.
                is_empty = not reply.message.text.strip() and len(messages) == len(opening)
                stage.stop(*(("failed", EMPTY_REPLY) if is_empty else ("answered", None)))
            messages.append(reply.message)
            for chosen in reply.message.requests:
                stage.tool_chosen(chosen, while_streaming=False)
            for chosen in reply.message.requests:
                shown = await _call(stage, chosen)
                messages.append(Message("tool", (ToolResult(chosen.id, shown),)))


async def _call(stage: ToolReplayer, chosen: ToolRequest) -> str:
    arguments = parse_arguments(chosen.arguments)
    garbled = ValueError("the arguments are no JSON object") if arguments is None else None
    answer = stage.tool_called(
        ToolInvocation(chosen.name, arguments or {}, takes_text=True, rejection=garbled)
    )
    assert isinstance(answer, ToolOutcome), "only a live read is let run, and a model has none"
    await asyncio.sleep(answer.delay_s)
    return answer.text or (f"{type(answer.error).__name__}: {answer.error}" if answer.error else "")


def player_for(candidate: Candidate, config: Config) -> CandidateRunner:
    """Raises `InputError` for a candidate that cannot be run as configured."""
    if candidate.model:
        return ModelLoop(candidate, config)
    return SubprocessRunner(candidate) if candidate.entry else HttpRunner(candidate)
