"""Run mode: have a whole agent play one live turn."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from shadowloop.records.config import Config
from shadowloop.records.outcomes import Outcome, Result
from shadowloop.records.plays import Play, PlayedCall
from shadowloop.records.privacy import holds_mask
from shadowloop.records.runs import Run
from shadowloop.sdk.shadowing.jobs import Job
from shadowloop.shadow.hosts import Hosts
from shadowloop.shadow.job import NO_MESSAGE, build_job
from shadowloop.shadow.mirror import Mirror
from shadowloop.shadow.pairings import Pairing
from shadowloop.shadow.request import Unaskable
from shadowloop.shadow.service import Service
from shadowloop.shadow.turns import LiveTurn, split_turns


class TurnMirror(Mirror[LiveTurn]):
    def __init__(self, pairing: Pairing, config: Config) -> None:
        super().__init__(pairing, config)
        candidate = pairing.candidate
        self._player = Hosts(candidate) if candidate.entry else Service(candidate)

    def parts(self, run: Run, trace_runs: Sequence[Run]) -> Sequence[LiveTurn]:
        return split_turns(run, trace_runs)

    async def prepare(self) -> None:
        await self._player.prepare()

    async def close(self) -> None:
        await self._player.close()

    async def _mirror(self, run: Run, part: LiveTurn) -> Outcome:
        job = build_job(run, part, self._candidate, self._config)
        if isinstance(job, Unaskable):
            is_greeting = job.reason == NO_MESSAGE and not part.is_last
            return self._outcome(run, part, "left_out" if is_greeting else "skipped", job.reason)
        likely_usd = sum(step.cost_usd or 0.0 for step in part.steps)
        return await self._within_budget(run, part, likely_usd, lambda: self._play(run, part, job))

    async def _play(self, run: Run, turn: LiveTurn, job: Job) -> Outcome:
        played = await self._player.play(job)
        ended_ns = time.time_ns()
        result, reason = played.result, played.reason
        if result == "skipped" and played.play.findings:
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
            charged_usd=played.charged_usd,
            masked=holds_mask(job.model_dump_json(include={"history", "message", "recorded"})),
            play=replace(masked_play(played.play, self._mask), delegated=delegated),
        )

    def _outcome(
        self, run: Run, part: LiveTurn, result: Result, reason: str | None, **details: Any
    ) -> Outcome:
        step_ids = tuple(step.step_id for step in part.steps)
        play = replace(details.pop("play", Play()), step_ids=step_ids)
        return super()._outcome(run, part, result, reason, play=play, **details)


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
