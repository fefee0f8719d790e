"""`silent`: an agent has sent nothing in a stretch in which it is usually busy."""

from collections.abc import Iterator, Sequence

from shadowloop.alerts import links
from shadowloop.alerts.alert import Signal
from shadowloop.alerts.rules.pace import Pace
from shadowloop.alerts.rules.traffic import DAY_S, WEEK_S
from shadowloop.records.alert_settings import Silent
from shadowloop.records.words import counted, duration

_LONGER_THAN_A_TRIAL_S = 3600


def silent(pace: Pace, rule: Silent, now_s: float) -> Iterator[Signal]:
    quiet_s = now_s - pace.last_s
    if not rule.at_least_s <= quiet_s < rule.forget_after_s:
        return
    missed = _usually_begun(pace, quiet_s)
    if missed >= rule.missed_conversations:
        yield Signal(
            rule="silent",
            agent=pace.agent,
            summary=(
                f"{pace.agent} has sent nothing for {duration(quiet_s)}, in which it usually "
                f"has {counted(missed, 'conversation')}"
            ),
            value=round(quiet_s),
            link=links.runs(pace.agent),
        )


def _usually_begun(pace: Pace, quiet_s: float) -> int:
    """The fewest in the same hours of earlier weeks, or else of earlier days, or just before."""
    known_s = pace.last_s - pace.minutes_s[0]
    if known_s < _LONGER_THAN_A_TRIAL_S:
        return 0
    weeks = [back_s for back_s in (WEEK_S, 2 * WEEK_S) if back_s <= known_s]
    days = [day * DAY_S for day in range(1, 7) if quiet_s <= day * DAY_S <= known_s]
    earlier: Sequence[float] = weeks or days or [quiet_s]
    return min(
        pace.between(pace.last_s - back_s, pace.last_s - back_s + quiet_s) for back_s in earlier
    )
