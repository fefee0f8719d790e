"""The scenarios of the condition `load`."""

from collections.abc import Iterable, Sequence
from functools import partial

from shadowloop.ingest.masked_facts import masker_for
from shadowloop.records.errors import InputError
from shadowloop.records.ids import derive_id
from shadowloop.records.load_settings import LoadSettings
from shadowloop.records.replays import Condition, Cue, Ending, Plan, ReplayedTurn
from shadowloop.records.suites import Case
from shadowloop.replay.load.conversations import canary_of, conversations_of, copies_of
from shadowloop.replay.load.player import LoadPlayer
from shadowloop.replay.scenarios import Scenario, Setup, as_recorded


def load(setup: Setup) -> Iterable[Scenario]:
    """Scenarios of one condition are played together."""
    settings, config = setup.agent.replay.load, setup.derived.config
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
        LoadPlayer,
        config=config,
        conversations=conversations,
        context_tokens=settings.context_tokens,
    )
    return [
        Scenario(condition, [case], count, script, settings.conversations, player)
        for case, count in zip(cases, trials, strict=True)
    ]


def _with_load_limits(case: Case, settings: LoadSettings) -> Case:
    """The case's limit on cost was not meant for the padding."""
    seconds = settings.max_turn_seconds or case.criteria.max_turn_seconds
    criteria = case.criteria.model_copy(update={"max_turn_seconds": seconds, "max_cost_usd": None})
    return case.model_copy(update={"criteria": criteria})


async def _with_canary(
    plan: Plan, played: Sequence[ReplayedTurn], *, ask_to_quote: bool
) -> Cue | Ending:
    """Only the first message has it. In the others it would mend a cache that they are keys of."""
    cue = await as_recorded(plan, played)
    if played or isinstance(cue, Ending):
        return cue
    canary = canary_of(plan.case, plan.trial, plan.seed)
    request = " Please put it at the end of each reply." if ask_to_quote else ""
    return cue.model_copy(update={"message": f"{cue.message}\n\n(This chat is {canary}.{request})"})
