"""Notice one call, or a short cycle of calls, coming again and again."""

from fnmatch import fnmatchcase

from shadowloop.records.frozen import record
from shadowloop.records.limits import Limits
from shadowloop.rules.arguments import canonical_arguments


@record
class Repeats:
    """All that needs remembering of the calls so far, however many there were.

    `recent` is the last few calls, newest first, as tool and a hash of the arguments.
    `streaks[i]` is how many calls running have equalled the call i + 1 places before them.
    """

    recent: tuple[tuple[str, int], ...] = ()
    streaks: tuple[int, ...] = ()

    def after(self, tool: str, arguments: str | None, limits: Limits) -> "Repeats":
        if arguments is None:
            return Repeats()  # with nothing to compare, no cycle runs through this call
        call = (tool, hash(canonical_arguments(tool, arguments)))
        streaks = tuple(
            streak + 1 if earlier == call else 0
            for earlier, streak in zip(self.recent, (*self.streaks, 0), strict=False)
        )
        return Repeats((call, *self.recent)[: limits.max_cycle_length], streaks)

    def excess(self, limits: Limits) -> str | None:
        """Describe the shortest cycle that has come more often than it may."""
        if limits.max_repeats is None:
            return None
        for length, streak in enumerate(self.streaks, start=1):
            times = streak // length + 1
            if times == 1:
                continue
            tools = [tool for tool, _ in reversed(self.recent[:length])]
            allowed = max(_allowed(tool, limits.max_repeats, limits) for tool in tools)
            if times > allowed:
                what = tools[0] if length == 1 else f"the cycle {' > '.join(tools)}"
                return f"{what} came {times} times running, same arguments (limit {allowed})"
        return None


def _allowed(tool: str, default: int, limits: Limits) -> int:
    budgets = (budget for glob, budget in limits.polling.items() if fnmatchcase(tool, glob))
    return next(budgets, default)
