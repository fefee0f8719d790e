"""A case's limits, for a conversation that is not the recorded one."""

from shadowloop.records.suites import Case


def stretched(case: Case, turns: int) -> Case:
    """The limits as they would be at the recorded rates, over as many as `turns`.

    Each turn is sent all before it, so cost grows with the square. One turn may now have the
    work of them all, or a context that is so many times longer.
    """
    criteria, recorded = case.criteria, len(case.turns)
    longer = max(turns / recorded, 1.0)
    cost, seconds = criteria.max_cost_usd, criteria.max_turn_seconds
    limits = {
        "max_cost_usd": cost and cost * longer**2,
        "max_turn_seconds": seconds and seconds * max(longer, recorded),
    }
    return case.model_copy(update={"criteria": criteria.model_copy(update=limits)})
