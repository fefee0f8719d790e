"""The gate's ruling as terminal text."""

from shadowloop.analytics.gate import wording
from shadowloop.analytics.gate.rulings import Ruling
from shadowloop.cli.terminal import console, grid
from shadowloop.cli.terminal_log import printable

EXIT_STATUS = {"promote": 0, "reject": 1, "hold": 3}

_TITLES = ("limit", "status", "estimate", "low", "high", "promote below", "reject above", "count")


def print_ruling(ruling: Ruling) -> None:
    subject = ruling.subject
    against = f" against {subject.reference}" if subject.reference else ""
    basis = f", on {subject.basis}" if subject.basis else ""
    lines = [f"{ruling.verdict}: {subject.candidate}{against} for {subject.agent}{basis}"]
    lines += [f"  - {reason}" for reason in ruling.reasons]
    print(printable("\n".join(lines)))

    rows = []
    for each in ruling.limits:
        figures = (each.estimate, each.low, each.high, each.promote_below, each.reject_above)
        cells = [wording.figure(each, value) for value in figures]
        status = each.status.replace("_", " ")
        rows.append([wording.title(each), status, *cells, f"{each.conversations:,}"])
        if reviewed := each.as_reviewed:
            bounds = [wording.figure(each, value) for value in (reviewed.low, reviewed.high)]
            rows.append(
                ["  as reviewed", "", wording.reviewed_range(reviewed), *bounds, "", "", ""]
            )
    if ruling.conversations.settled and rows:
        print()
        console().print(grid(_TITLES, [title in _TITLES[:2] for title in _TITLES], rows))
