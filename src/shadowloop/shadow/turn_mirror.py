"""Run mode: have a whole agent play one live turn."""

import re
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from shadowloop.records.config import Config
from shadowloop.records.outcomes import Outcome, Result
from shadowloop.records.plays import Play, PlayedCall
from shadowloop.records.privacy import holds_mask
from shadowloop.records.runs import Effect, Run, ToolCall
from shadowloop.rules.effects import effect_of
from shadowloop.sdk.shadowing.jobs import Job, Played
from shadowloop.shadow.budgeted_turn import play_within
from shadowloop.shadow.draws import StepKind
from shadowloop.shadow.hosts import Hosts
from shadowloop.shadow.job import NO_MESSAGE, build_job
from shadowloop.shadow.mirror import Calls, Mirror, step_kind
from shadowloop.shadow.pairings import Pairing
from shadowloop.shadow.request import Unaskable
from shadowloop.shadow.retries import OVER_BUDGET, Retrier, Trouble
from shadowloop.shadow.service import Service
from shadowloop.shadow.turns import LiveTurn, split_turns

# An exception of a model's client or of a framework, as the end of a traceback shows it.
_CLIENT_ERROR = re.compile(
    r"(?:openai|anthropic|litellm|groq|google\.genai|pydantic_ai|langchain_\w+)[\w.]*"
    r"\.(?P<name>\w+): (?:(?:Error code: |status_code: )?(?P<status>\d{3})\b)?"
)
_STATUS_BY_NAME = {
    "AuthenticationError": 401,
    "RateLimitError": 429,
    **dict.fromkeys(("InternalServerError", "ServiceUnavailableError"), 500),
    **dict.fromkeys(("APIConnectionError", "APITimeoutError"), 500),
}


class TurnMirror(Mirror[LiveTurn]):
    def __init__(self, pairing: Pairing, config: Config) -> None:
        super().__init__(pairing, config)
        candidate = pairing.candidate
        self._player = Hosts(candidate) if candidate.entry else Service(candidate)
        self._retrier = Retrier(pairing.title, self._send, candidate.retries)

    def parts(self, run: Run, trace_runs: Sequence[Run]) -> Sequence[LiveTurn]:
        return split_turns(run, trace_runs)

    async def prepare(self) -> None:
        await self._player.prepare()

    async def close(self) -> None:
        await self._player.close()

    def _reference_calls(self, run: Run, part: LiveTurn) -> tuple[StepKind, Calls]:
        numbers = {step.number for step in part.steps}
        calls = [*(call for call in run.calls if call.step in numbers), *part.delegated]
        kind = step_kind([self._effect(run, call) for call in calls])
        return kind, self._writes(run, calls)

    def _calls(self, run: Run, outcome: Outcome) -> Calls:
        return self._writes(run, outcome.play.calls if outcome.play else ())

    def _writes(self, run: Run, calls: Sequence[ToolCall | PlayedCall]) -> Calls:
        return [(each.tool, each.arguments) for each in calls if self._effect(run, each) != "read"]

    def _effect(self, run: Run, call: ToolCall | PlayedCall) -> Effect:
        return call.effect or effect_of(call.tool, run, self._agent)

    async def _mirror(self, run: Run, part: LiveTurn, payer: str) -> Outcome:
        job = build_job(run, part, self._candidate, self._config)
        if isinstance(job, Unaskable):
            is_greeting = job.reason == NO_MESSAGE and not part.is_last
            return self._outcome(run, part, "left_out" if is_greeting else "skipped", job.reason)
        likely_usd = sum(step.cost_usd or 0.0 for step in part.steps)
        return await self._play(run, part, job, likely_usd)

    async def _send(self, request: tuple[Job, float]) -> tuple[Played, Trouble | None]:
        job, likely_usd = request
        budget, play = self.budgets[self._pairing.name], self._player.play
        played = await play_within(
            budget, self._candidate, play, job, likely_usd=likely_usd, most_usd=job.max_cost_usd
        )
        if played.result == "over_budget" and not played.play.findings:
            return played, OVER_BUDGET
        return played, provider_trouble(played)

    async def _play(self, run: Run, turn: LiveTurn, job: Job, likely_usd: float) -> Outcome:
        tries = await self._retrier.wait_out((job, likely_usd))
        ended_ns = time.time_ns()
        steps = (step for each in tries.every_result for step in each.play.steps)
        charge = {
            "charged_usd": sum(each.charged_usd for each in tries.every_result),
            "is_estimate": any(each.is_estimate for each in tries.every_result),
            "model": next((step.model for step in steps if step.cost_usd is None), None),
        }
        if tries.unavailable:
            return self._outcome(run, turn, "skipped", tries.unavailable, **charge)
        if (played := tries.result) is None:
            return self._over_budget(run, turn, self._pairing.name, **charge)
        result, reason = played.result, played.reason
        if result in ("skipped", "over_budget") and played.play.findings:
            # An attempt at a side effect must show, though the turn could not be played out.
            result, reason = "failed", f"{played.play.findings[0].rule}, and then {reason}"
        delegated = tuple(
            PlayedCall(
                1, each.tool, each.arguments, "live", each.result, bool(each.failed), each.effect
            )
            for each in turn.delegated
            if each.origin != "tool" and each.executed is not False
        )
        return self._outcome(
            run,
            turn,
            result,
            reason,
            started_ns=ended_ns - played.duration_ns,
            ended_ns=ended_ns,
            text=self._mask(played.reply),
            **charge,
            masked=holds_mask(job.model_dump_json(include={"history", "message", "recorded"})),
            play=replace(masked_play(played.play, self._mask), delegated=delegated),
        )

    def _outcome(
        self, run: Run, part: LiveTurn, result: Result, reason: str | None, **details: Any
    ) -> Outcome:
        step_ids = tuple(step.step_id for step in part.steps)
        play = replace(details.pop("play", Play()), step_ids=step_ids)
        return super()._outcome(run, part, result, reason, play=play, **details)


def provider_trouble(played: Played) -> Trouble | None:
    """Return the provider's error that ended a turn, where the exception shows one.

    A turn with findings stands as it is. Its connection may have been refused by the sandbox.
    """
    reason = played.reason or ""
    found = _CLIENT_ERROR.match(reason)
    if played.result != "failed" or played.play.findings or found is None:
        return None
    status = int(found["status"] or _STATUS_BY_NAME.get(found["name"], 0))
    if status in (401, 402) or "insufficient_quota" in reason:
        return Trouble("account", reason)
    if status == 429:
        return Trouble("rate_limit", reason)
    return Trouble("unclear", reason) if status >= 500 else None


def masked_play(play: Play, mask: Callable[[str], str]) -> Play:
    return Play(
        steps=tuple(replace(each, text=mask(each.text)) for each in play.steps),
        calls=tuple(
            replace(
                each,
                arguments=each.arguments and mask(each.arguments),
                result=each.result and mask(each.result),
            )
            for each in play.calls
        ),
        findings=tuple(replace(each, detail=mask(each.detail)) for each in play.findings),
    )
