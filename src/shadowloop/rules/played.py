"""What a whole candidate reports of a turn, as the steps and calls of a run."""

from collections.abc import Sequence

from shadowloop.records.messages import Message, Text, ToolRequest
from shadowloop.records.plays import PlayedCall, PlayedStep
from shadowloop.records.runs import Step, ToolCall, seconds_between


def played_call(played: PlayedCall, earlier_steps: int, executed: bool = True) -> ToolCall:
    return ToolCall(
        step=(played.step or 0) + earlier_steps or None,
        tool=played.tool,
        arguments=played.arguments,
        result=played.result,
        failed=played.failed,
        effect=played.effect,
        executed=executed,
        origin=played.origin,
        answer=played.answer,
        fault=played.fault,
    )


def played_step(
    played: PlayedStep, number: int, turn: int | None, calls: Sequence[ToolCall]
) -> Step:
    duration_s = seconds_between(played.started_ns, played.ended_ns)
    requests = [
        ToolRequest(None, call.tool, call.arguments or "")
        for call in calls
        if call.step == number and call.origin == "model"
    ]
    return Step(
        number=number,
        step_id=str(number),
        turn=turn,
        model=played.model,
        started_ns=played.started_ns,
        duration_s=duration_s,
        model_s=duration_s,
        usage=played.usage,
        context_tokens=played.context_tokens,
        tokens_estimated=played.usage is None or played.usage.input_tokens is None,
        offers_tools=played.offers_tools,
        finish_reason=played.finish_reason,
        cost_usd=played.cost_usd,
        decision=Message("assistant", (Text(played.text), *requests)),
    )
