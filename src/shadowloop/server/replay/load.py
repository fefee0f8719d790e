"""The condition `load`: many large conversations at once, each with a canary word."""

import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import orjson

from shadowloop.formats.values import json_text
from shadowloop.records.base import derive_id
from shadowloop.records.errors import InputError
from shadowloop.records.messages import TOKENS_PER_MESSAGE, estimate_text_tokens
from shadowloop.records.runs import CROSSTALK, Finding
from shadowloop.rules.faults import canaries_in, canary_for, find_crosstalk
from shadowloop.rules.prices import load_prices
from shadowloop.sandbox.workers import SharedSubprocessRunner, with_findings
from shadowloop.sdk.candidate.protocol import TurnRequest, TurnResult
from shadowloop.server.config.candidates import Candidate
from shadowloop.server.config.replay import LoadSettings
from shadowloop.server.config.root import Config
from shadowloop.server.facts.replays import (
    Condition,
    ReplayedTurn,
    TrialEnding,
    TrialPlan,
    UserTurn,
)
from shadowloop.server.facts.suites import SuiteCase
from shadowloop.server.ingest.masking import masker_for
from shadowloop.server.replay.runners import player_for
from shadowloop.server.replay.scenarios import Scenario, ScenarioContext, as_recorded


@dataclass(frozen=True)
class LoadConversation:
    """`may_see` are its own canary, and those of the trials that are the same person's."""

    case: SuiteCase
    trial: int
    canary: str
    may_see: tuple[str, ...]

    @property
    def opening_tokens(self) -> int:
        """Of its first request, as recorded."""
        case = self.case
        tools = json_text(case.tools) if case.tools else None
        texts = case.instructions, tools, case.greeting, case.turns[0].user
        return sum(map(estimate_text_tokens, texts))


def copies_of(cases: Sequence[SuiteCase], at_once: int) -> list[int]:
    """Every case is played, and a small suite is repeated evenly until it fills the load."""
    each, rest = divmod(max(at_once, len(cases)), len(cases))
    return [each + (place < rest) for place in range(len(cases))]


def canary_of(case: SuiteCase, trial: int, seed: int) -> str:
    return canary_for(str(seed), case.id, str(trial))


def conversations_of(
    case: SuiteCase, trials: int, seed: int, *, is_only: bool
) -> list[LoadConversation]:
    """A case's `context` may name a customer or a session, by which an agent rightly remembers.

    Its trials may then see each other, unless it `is_only`, where that would leave no check.
    """
    canaries = tuple(canary_of(case, trial, seed) for trial in range(trials))
    are_one = not is_only and any(turn.context for turn in case.turns)
    return [
        LoadConversation(case, trial, canary, canaries if are_one else (canary,))
        for trial, canary in enumerate(canaries)
    ]


_EXCHANGE_TOKENS = 1_000
# No figure, name, request or word of assent, which an agent or an assertion could act on.
_WHEN = (
    *("Last spring", "One grey morning", "Over the winter", "On a quiet evening", "Years ago"),
    *("After the rain", "In late summer", "Around dawn", "During the holidays", "At dusk"),
)
_WHO = ("I", "my neighbour", "an old friend", "my cousin", "our walking club", "a colleague")
_DID = ("sketched", "read about", "walked past", "photographed", "wrote about", "came upon")
_WHAT = (
    *("a heron", "an old oak", "a stone bridge", "a field of barley", "a ruined mill"),
    *("a flock of geese", "a bed of ferns", "a lighthouse", "a row of beehives", "a fox"),
)
_WHERE = (
    *("by the river", "on the far hill", "near the dunes", "at the edge of the wood"),
    *("beyond the orchard", "along the canal", "below the cliffs", "in the next valley"),
)
_AND = (
    *("and the light was soft", "and it was very still", "and the wind had dropped"),
    *("and the air smelled of hay", "and the path was dry", "and the sky was clear"),
)
_ANSWERS = ("That sounds pleasant.", "What a nice memory.", "Thank you for the story.")


def padding(canary: str, tokens: int) -> list[dict[str, str]]:
    """Chat messages of at least that many tokens, which the canary both marks and seeds.

    No two conversations get the same, so a provider's prompt cache helps no more than it would.
    """
    chance = random.Random(canary)
    messages: list[dict[str, str]] = []
    while tokens > 0:
        answer = chance.choice(_ANSWERS)
        around = 2 * TOKENS_PER_MESSAGE + estimate_text_tokens(answer)
        story = f"Just small talk in chat {canary}, with nothing for you to do."
        while estimate_text_tokens(story) + around < min(tokens, _EXCHANGE_TOKENS):
            when, who, did, what, where, end = map(
                chance.choice, (_WHEN, _WHO, _DID, _WHAT, _WHERE, _AND)
            )
            story += f" {when} {who} {did} {what} {where}, {end}."
        messages += [{"role": "user", "content": story}, {"role": "assistant", "content": answer}]
        tokens -= estimate_text_tokens(story) + around
    return messages


class LoadRunner:
    """`conversations` are by canary."""

    def __init__(
        self,
        candidate: Candidate,
        config: Config,
        conversations: Mapping[str, LoadConversation],
        context_tokens: int,
    ) -> None:
        self._player = (
            SharedSubprocessRunner(candidate) if candidate.entry else player_for(candidate, config)
        )
        self._conversations = conversations
        self._context_tokens = context_tokens

    async def prepare(self) -> None:
        load_prices()
        await self._player.prepare()

    async def close(self) -> None:
        await self._player.close()

    async def play(self, job: TurnRequest) -> TurnResult:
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

    def _padded(self, job: TurnRequest, conversation: LoadConversation) -> TurnRequest:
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


def load(setup: ScenarioContext) -> Iterable[Scenario]:
    """Scenarios of one condition are played together."""
    settings, config = setup.agent.replay.load, setup.warehouse.config
    cases = [_with_load_limits(case, settings) for case in setup.suite.cases]
    if not cases:
        return []
    trials = [each * setup.stress_trials for each in copies_of(cases, settings.conversations)]
    conversations = {
        each.canary: each
        for case, count in zip(cases, trials, strict=True)
        for each in conversations_of(case, count, setup.seed, is_only=len(cases) == 1)
    }
    mask = masker_for(config.privacy).text
    if hidden := next((each for each in conversations if mask(each) != each), None):
        raise InputError(
            f'a pattern under [privacy] masks "{hidden}", with which load marks a conversation; '
            "make the pattern narrower"
        )
    condition = Condition(
        kind="load",
        name="load",
        level=settings.conversations,
        definition=derive_id(settings.model_dump_json(include={"context_tokens", "ask_to_quote"})),
    )
    script = partial(_with_canary, ask_to_quote=settings.ask_to_quote)
    player = partial(
        LoadRunner,
        config=config,
        conversations=conversations,
        context_tokens=settings.context_tokens,
    )
    return [
        Scenario(condition, [case], count, script, settings.conversations, player)
        for case, count in zip(cases, trials, strict=True)
    ]


def _with_load_limits(case: SuiteCase, settings: LoadSettings) -> SuiteCase:
    """The case's limit on cost was not meant for the padding."""
    seconds = settings.max_turn_seconds or case.criteria.max_turn_seconds
    criteria = case.criteria.model_copy(update={"max_turn_seconds": seconds, "max_cost_usd": None})
    return case.model_copy(update={"criteria": criteria})


async def _with_canary(
    plan: TrialPlan, played: Sequence[ReplayedTurn], *, ask_to_quote: bool
) -> UserTurn | TrialEnding:
    """Only the first message has it. In the others it would mend a cache that they are keys of."""
    cue = await as_recorded(plan, played)
    if played or isinstance(cue, TrialEnding):
        return cue
    canary = canary_of(plan.case, plan.trial, plan.seed)
    request = " Please put it at the end of each reply." if ask_to_quote else ""
    return cue.model_copy(update={"message": f"{cue.message}\n\n(This chat is {canary}.{request})"})
