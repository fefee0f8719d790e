"""Several budgets with one shared limit, as in several processes."""

import asyncio
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shadowloop.server.candidates.budget import Budget, ClaimRequest, SharedBudget
from shadowloop.server.config.root import parse_config
from shadowloop.server.facts.outcomes import utc_day


def budget_of(store, worker, limit):
    budget = Budget(limit, "")
    budget.shared = SharedBudget(store, worker, "candidate", "support", "mini")
    budget.shared.renew_s = 0.1
    return budget


async def spent_by(budget, calls, likely, cost, max_usd=0):
    async def call():
        async with budget.reserve(likely, max_usd) as reservation:
            if reservation is None:
                return 0
            await asyncio.sleep(0.001)
            reservation.charged_usd = cost
            return cost

    charges = await asyncio.gather(*(call() for _ in range(calls)))
    await budget.release()
    return sum(charges)


def together(store, limit, **calls):
    async def run():
        budgets = [budget_of(store, worker, limit) for worker in "abc"]
        for budget in budgets:
            budget.shared.renew_s = 0.5  # or a busy machine would pass for a crash
        return sum(await asyncio.gather(*(spent_by(budget, **calls) for budget in budgets)))

    return asyncio.run(run())


def test_workers_together_spend_one_budget_to_its_end(workspace):
    assert together(workspace.store, 5.1, calls=20, likely=0.25, cost=0.25) == 5


def test_workers_keep_the_budget_where_calls_cost_far_more_than_was_likely(workspace):
    assert together(workspace.store, 5.1, calls=4, likely=0.01, cost=2, max_usd=2) == 4


@given(st.integers(1, 8), st.integers(0, 8), st.integers(0, 8), st.integers(8, 40))
def test_calls_spend_all_that_fits_and_no_more(cost, likely, spare, limit):
    likely = min(likely, cost)

    spent = asyncio.run(spent_by(Budget(limit, ""), 41, likely, cost, max_usd=cost + spare))

    # Only the calls that begin before any has ended can be wrong about their cost.
    assert limit - cost < spent < limit + cost
    assert spent <= limit or likely < cost


def test_everything_that_spends_has_a_budget_by_default():
    model = {"model": "m"}
    table = {
        "candidates": {"a": model, "b": model, "whole": {"entry": "agent:entry"}},
        "control": [True, "agent:entry"],
        "judge": model,
        "assertions": {"judged": model},
    }
    agent = parse_config({"agents": {"support": table}}).agent("support")

    spenders = (*agent.candidates.values(), *agent.control, agent.judge, agent.assertions.judged)
    assert [spender.budget_usd_per_day for spender in spenders] == [20, 20, 20, 40, 20, 20, 20]


def test_the_reservations_of_others_delay_a_call_and_do_not_refuse_it(workspace):
    assert together(workspace.store, 1, calls=4, likely=0.4, cost=0.01) == pytest.approx(0.12)


def test_what_a_crashed_worker_claimed_stays_spent(workspace):
    crashed = budget_of(workspace.store, "crashed", 1).shared
    crashed.claim(utc_day(time.time_ns()), ClaimRequest(1, 0, 0, 0, requested_usd=0.5))

    successor = budget_of(workspace.store, "successor", 1)
    assert asyncio.run(spent_by(successor, 10, 0.125, 0.125)) == 0.375


def test_yesterdays_claims_do_not_count_today(workspace):
    earlier = budget_of(workspace.store, "earlier", 1).shared
    earlier.claim(utc_day(time.time_ns()) - 1, ClaimRequest(1, 0, 1, 1, None))

    assert asyncio.run(spent_by(budget_of(workspace.store, "now", 1), 3, 0.5, 0.5)) == 1


def test_without_its_state_file_a_budget_goes_by_the_stored_charges(workspace):
    budget = budget_of(workspace.store, "a", 1)
    budget.set_spent_by_others(utc_day(time.time_ns()), 0.75)

    assert asyncio.run(spent_by(budget, 3, 0.25, 0.25)) == 0.25


def test_a_crashed_worker_is_not_waited_for_because_its_clock_was_ahead(workspace, monkeypatch):
    crashed, ahead_s = budget_of(workspace.store, "crashed", 1).shared, time.time() + 10**6
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: ahead_s)
        crashed.claim(utc_day(time.time_ns()), ClaimRequest(1, 0, 0, 0, requested_usd=0.5))

    spending = spent_by(budget_of(workspace.store, "successor", 1), 10, 0.125, 0.125)
    assert asyncio.run(asyncio.wait_for(spending, 60)) == 0.375
