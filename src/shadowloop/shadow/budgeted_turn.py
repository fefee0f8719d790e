"""Play one turn within a budget, for run mode and for a replay."""

from collections.abc import Awaitable, Callable

from shadowloop.records.budgets import assumed_price_note
from shadowloop.records.candidates import Candidate
from shadowloop.records.messages import Usage
from shadowloop.rules.own_prices import PriceList, assumed_cost_usd
from shadowloop.sdk.shadowing.jobs import Job, Played
from shadowloop.shadow.budget import Budget

_UNSEEN_CALL = Usage(2_000, 300)  # what a turn is taken to have used, if nothing else is known
_UNSEEN_NOTE = (
    "A turn that answers with no recorded model call counts at an assumed cost; wrap the "
    "candidate's model in sl.model to count the real one"
)


async def play_within(
    budget: Budget,
    candidate: Candidate,
    play: Callable[[Job], Awaitable[Played]],
    job: Job,
    *,
    likely_usd: float,
    most_usd: float,
) -> Played:
    """Return the played turn, which is `over_budget` if it could not be begun or finished.

    The turn is told how much was reserved for it, and begins no model call that would pass that.
    """
    played = await _reserve_and_play(budget, candidate, play, job, likely_usd, most_usd)
    has_free_model = any(not (each.input or each.output) for each in job.prices.values())
    if played is None and has_free_model and budget.may_have_free_turns:
        # Only the turn knows which model it asks. With nothing reserved, a free one can go on.
        played = await _reserve_and_play(budget, candidate, play, job, 0, 0)
        if played is None or played.charged_usd or played.result == "over_budget":
            budget.may_have_free_turns = False
    played = played or Played(result="over_budget")
    prices = PriceList(job.prices)
    for step in played.play.steps:
        if step.model and step.cost_usd is None and not prices.knows(step.model):
            budget.assume(assumed_price_note(step.model))
    if played.result == "over_budget":
        budget.refuse()
    return played


async def _reserve_and_play(
    budget: Budget,
    candidate: Candidate,
    play: Callable[[Job], Awaitable[Played]],
    job: Job,
    likely_usd: float,
    most_usd: float,
) -> Played | None:
    async with budget.reserve(likely_usd, most_usd) as reservation:
        if reservation is None:
            return None
        if reservation.usd < job.max_cost_usd:
            job = job.model_copy(update={"budget_usd": reservation.usd})
        played = await play(job)
        if _may_hide_calls(candidate, played):
            usd = max(played.charged_usd, likely_usd or assumed_cost_usd(_UNSEEN_CALL))
            played = played.model_copy(update={"charged_usd": usd, "is_estimate": True})
            if not played.is_stuck:
                budget.assume(_UNSEEN_NOTE)
        reservation.charged_usd = played.charged_usd
    return played


def _may_hide_calls(candidate: Candidate, played: Played) -> bool:
    """Return whether a turn that could reach a model answered, or was lost, with none in sight."""
    has_network = bool(candidate.url or candidate.allow or candidate.unconfined)
    may_have_asked = played.is_stuck or played.result == "answered"
    return has_network and may_have_asked and not played.play.steps
