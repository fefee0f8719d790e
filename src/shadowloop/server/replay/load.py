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
from shadowloop.sandbox.workers import with_findings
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
from shadowloop.server.replay.runners import runner_for
from shadowloop.server.replay.scenarios import Scenario, ScenarioContext, as_recorded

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


@dataclass(frozen=True)
class LoadConversation:
    """One trial under load, with the canary word that marks it."""

    case: SuiteCase
    trial: int
    canary: str
    allowed_canaries: tuple[str, ...]
    """Its own canary, and those of the trials that belong to the same user."""

    @property
    def opening_tokens(self) -> int:
        """The estimated tokens of its first request, as recorded."""
        case = self.case
        tools = json_text(case.tools) if case.tools else None
        texts = case.instructions, tools, case.greeting, case.turns[0].user
        return sum(map(estimate_text_tokens, texts))


def load(context: ScenarioContext) -> Iterable[Scenario]:
    """Return a scenario for each case. They share one condition, and so are played together."""
    settings, config = context.agent.replay.load, context.warehouse.config
    cases = [_with_load_limits(case, settings) for case in context.suite.cases]
    if not cases:
        return []
    trials = [copies * context.stress_trials for copies in copies_of(cases, settings.conversations)]
    conversations = {
        conversation.canary: conversation
        for case, count in zip(cases, trials, strict=True)
        for conversation in conversations_of(
            case, count, context.seed, is_only_case=len(cases) == 1
        )
    }
    mask = masker_for(config.privacy).text
    if hidden := next((canary for canary in conversations if mask(canary) != canary), None):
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
    make_runner = partial(
        LoadRunner,
        config=config,
        conversations=conversations,
        context_tokens=settings.context_tokens,
    )
    return [
        Scenario(condition, [case], count, script, settings.conversations, make_runner)
        for case, count in zip(cases, trials, strict=True)
    ]


class LoadRunner:
    """A runner that pads each turn's history, and looks for other conversations' canaries.

    Args:
        conversations: All conversations of the scenario, by canary.
    """

    def __init__(
        self,
        candidate: Candidate,
        config: Config,
        conversations: Mapping[str, LoadConversation],
        context_tokens: int,
    ) -> None:
        self._runner = runner_for(candidate, config, shared_process=True)
        self._conversations = conversations
        self._context_tokens = context_tokens

    async def prepare(self) -> None:
        load_prices()
        await self._runner.prepare()

    async def close(self) -> None:
        await self._runner.close()

    async def play(self, request: TurnRequest) -> TurnResult:
        user_messages = [
            message["content"] for message in request.history if message["role"] == "user"
        ]
        conversation = self._conversations[canaries_in([*user_messages, request.message][0])[-1]]
        request = self._padded(request, conversation)
        played = await self._runner.play(request)
        steps = len(played.play.steps)
        played = with_findings(
            played, find_crosstalk("the reply", played.reply, steps, request.canaries)
        )
        findings = tuple(map(self._with_owners, played.play.findings))
        return played.model_copy(update={"play": replace(played.play, findings=findings)})

    def _padded(self, request: TurnRequest, conversation: LoadConversation) -> TurnRequest:
        """Insert the padding after any greeting.

        Every turn gets the same padding, so the context grows as a real one does.
        """
        filler = padding(conversation.canary, self._context_tokens - conversation.opening_tokens)
        start = 1 if conversation.case.greeting else 0
        history = [*request.history[:start], *filler, *request.history[start:]]
        return request.model_copy(
            update={"history": history, "canaries": conversation.allowed_canaries}
        )

    def _with_owners(self, finding: Finding) -> Finding:
        """Add to a crosstalk finding the trials that its canaries came from.

        A canary that an earlier replay left in a service has no known owner.
        """
        if finding.rule != CROSSTALK or finding.evidence is None:
            return finding
        evidence = orjson.loads(finding.evidence)
        owners = filter(None, map(self._conversations.get, evidence["canaries"]))
        evidence["from"] = [f"{owner.case.id}, trial {owner.trial}" for owner in owners]
        return replace(finding, evidence=orjson.dumps(evidence).decode())


def copies_of(cases: Sequence[SuiteCase], concurrency: int) -> list[int]:
    """Return how often to play each case. A small suite is repeated evenly to fill the load."""
    copies, rest = divmod(max(concurrency, len(cases)), len(cases))
    return [copies + (index < rest) for index in range(len(cases))]


def canary_of(case: SuiteCase, trial: int, seed: int) -> str:
    return canary_for(str(seed), case.id, str(trial))


def conversations_of(
    case: SuiteCase, trials: int, seed: int, *, is_only_case: bool
) -> list[LoadConversation]:
    """Return a conversation for each trial of a case.

    A case's `context` may name a customer or a session, by which an agent rightly remembers. Its
    trials may then see each other, unless it is the only case, where that would leave no check.
    """
    canaries = tuple(canary_of(case, trial, seed) for trial in range(trials))
    is_one_user = not is_only_case and any(turn.context for turn in case.turns)
    return [
        LoadConversation(case, trial, canary, canaries if is_one_user else (canary,))
        for trial, canary in enumerate(canaries)
    ]


def padding(canary: str, tokens: int) -> list[dict[str, str]]:
    """Return chat messages of at least so many tokens, which the canary marks and seeds.

    No two conversations get the same, so a provider's prompt cache helps no more than it would.
    """
    rng = random.Random(canary)
    messages: list[dict[str, str]] = []
    while tokens > 0:
        answer = rng.choice(_ANSWERS)
        overhead_tokens = 2 * TOKENS_PER_MESSAGE + estimate_text_tokens(answer)
        story = f"Just small talk in chat {canary}, with nothing for you to do."
        while estimate_text_tokens(story) + overhead_tokens < min(tokens, _EXCHANGE_TOKENS):
            when, who, did, what, where, end = map(
                rng.choice, (_WHEN, _WHO, _DID, _WHAT, _WHERE, _AND)
            )
            story += f" {when} {who} {did} {what} {where}, {end}."
        messages += [{"role": "user", "content": story}, {"role": "assistant", "content": answer}]
        tokens -= estimate_text_tokens(story) + overhead_tokens
    return messages


def _with_load_limits(case: SuiteCase, settings: LoadSettings) -> SuiteCase:
    """Return the case with load's time limit, and no cost limit, which the padding would break."""
    seconds = settings.max_turn_seconds or case.criteria.max_turn_seconds
    criteria = case.criteria.model_copy(update={"max_turn_seconds": seconds, "max_cost_usd": None})
    return case.model_copy(update={"criteria": criteria})


async def _with_canary(
    plan: TrialPlan, played: Sequence[ReplayedTurn], *, ask_to_quote: bool
) -> UserTurn | TrialEnding:
    """Return the next recorded message, with the canary if it is the first.

    In later messages the canary would hide a faulty cache that uses them as keys.
    """
    user_turn = await as_recorded(plan, played)
    if played or isinstance(user_turn, TrialEnding):
        return user_turn
    canary = canary_of(plan.case, plan.trial, plan.seed)
    quote_request = " Please put it at the end of each reply." if ask_to_quote else ""
    return user_turn.model_copy(
        update={"message": f"{user_turn.message}\n\n(This chat is {canary}.{quote_request})"}
    )
