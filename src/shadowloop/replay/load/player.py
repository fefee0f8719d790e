"""Pads each turn on its way to the candidate, so that the store holds none of the padding."""

from collections.abc import Mapping
from dataclasses import replace

import orjson

from shadowloop.records.candidates import Candidate
from shadowloop.records.config import Config
from shadowloop.records.rule_names import CROSSTALK
from shadowloop.records.runs import Finding
from shadowloop.replay.load.conversations import Conversation
from shadowloop.replay.load.padding import padding
from shadowloop.replay.players import player_for
from shadowloop.rules.prices import load_prices
from shadowloop.rules.replay.crosstalk import canaries_in, find_crosstalk
from shadowloop.sdk.shadowing.jobs import Job, Played
from shadowloop.shadow.hosts import SharedHost, with_findings


class LoadPlayer:
    """`conversations` are by canary."""

    def __init__(
        self,
        candidate: Candidate,
        config: Config,
        conversations: Mapping[str, Conversation],
        context_tokens: int,
    ) -> None:
        self._player = SharedHost(candidate) if candidate.entry else player_for(candidate, config)
        self._conversations = conversations
        self._context_tokens = context_tokens

    async def prepare(self) -> None:
        load_prices()
        await self._player.prepare()

    async def close(self) -> None:
        await self._player.close()

    async def play(self, job: Job) -> Played:
        said = [each["content"] for each in job.history if each["role"] == "user"]
        conversation = self._conversations[canaries_in([*said, job.message][0])[-1]]
        job = self._padded(job, conversation)
        played = await self._player.play(job)
        steps = len(played.play.steps)
        played = with_findings(
            played, find_crosstalk("the reply", played.reply, steps, job.canaries)
        )
        findings = tuple(map(self._with_owners, played.play.findings))
        return played.model_copy(update={"play": replace(played.play, findings=findings)})

    def _padded(self, job: Job, conversation: Conversation) -> Job:
        """Every turn gets the same, after any greeting, so the context grows as a real one does."""
        filler = padding(conversation.canary, self._context_tokens - conversation.opening_tokens)
        start = 1 if conversation.case.greeting else 0
        history = [*job.history[:start], *filler, *job.history[start:]]
        return job.model_copy(update={"history": history, "canaries": conversation.may_see})

    def _with_owners(self, finding: Finding) -> Finding:
        """A canary that an earlier replay left in a service has no known owner."""
        if finding.rule != CROSSTALK or finding.evidence is None:
            return finding
        evidence = orjson.loads(finding.evidence)
        owners = filter(None, map(self._conversations.get, evidence["canaries"]))
        evidence["from"] = [f"{each.case.id}, trial {each.trial}" for each in owners]
        return replace(finding, evidence=orjson.dumps(evidence).decode())
