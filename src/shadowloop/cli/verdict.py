"""The gate's result as terminal text."""

from shadowloop.analytics.gate import wording
from shadowloop.analytics.gate.results import GateResult
from shadowloop.cli.terminal import console, explained, grid
from shadowloop.cli.terminal_log import printable

EXIT_STATUS = {"promote": 0, "reject": 1, "hold": 3}

_TITLES = ("limit", "status", "estimate", "low", "high", "promote below", "reject above", "count")


def print_result(result: GateResult) -> None:
    """Print the answer in words, and then the figures."""
    target = result.subject
    against = f" against {target.reference}" if target.reference else ""
    basis = f", on {target.basis}" if target.basis else ""
    heading = f"{result.verdict}: {target.candidate}{against} for {target.agent}{basis}"
    print(printable("\n".join((*explained(result.as_json()), "", heading))))

    rows = []
    for limit in (limit for limit in result.limits if limit.status != "no_data"):
        figures = (limit.estimate, limit.low, limit.high, limit.promote_below, limit.reject_above)
        cells = [wording.figure(limit, value) for value in figures]
        rows.append([wording.title(limit), limit.status, *cells, f"{limit.conversations:,}"])
        if reviewed := limit.as_reviewed:
            estimate, count = wording.reviewed_range(reviewed), f"{reviewed.reviews:,}"
            bounds = [wording.figure(limit, value) for value in (reviewed.low, reviewed.high)]
            rows.append(["  worse, by reviews", "", estimate, *bounds, "", "", count])
    if rows:
        console().print(grid(_TITLES, [title in _TITLES[:2] for title in _TITLES], rows))
