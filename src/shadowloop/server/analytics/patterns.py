"""Descriptions of patterns of divergence, in words that say what the candidate does."""

from collections import defaultdict

from shadowloop.records.errors import listed
from shadowloop.server.analytics.queries import Row

_CHANGES = {
    "extra": "adds {tools}",
    "missed": "leaves out {tools}",
    "more": "calls {tools} more often and with other arguments",
    "fewer": "calls {tools} less often and with other arguments",
    "moved": "calls {tools} in another turn",
}
_TIMINGS = {"premature": "a turn early", "deferred": "a turn late"}
_REFERENCE_INSTEAD = {"handoff": "handed off", "reply": "replied", "no write": "wrote nothing"}
_CANDIDATE_INSTEAD = {"handoff": "hands off", "reply": "replies", "no write": "writes nothing"}


def describe(pattern: Row) -> str:
    """Return a clause such as "replies where v1 called refund", from a row of `patterns.sql`."""
    if pattern["kind"] == "failed":
        return f"gives no answer: {pattern['error']}" if pattern["error"] else "gives no answer"
    if pattern["kind"] == "reply":
        return "says something different"
    reference, changes = pattern["reference"], pattern["changes"]
    reference_did = _REFERENCE_INSTEAD.get(pattern["reference_instead"])
    candidate_does = _CANDIDATE_INSTEAD.get(pattern["candidate_instead"])
    timing = _TIMINGS.get(pattern["timing"])
    change_kinds = {change["change"] for change in changes}
    tools = listed([change["tool"] for change in changes])

    if change_kinds == {"missed"} and candidate_does:
        return f"{candidate_does} where {reference} called {tools}" + (
            f" and {reference_did}" if reference_did else ""
        )
    if timing and len(changes) == 1 and change_kinds <= {"extra", "moved"}:
        text = f"calls {tools} {timing}"
        if pattern["timing"] == "premature" and pattern["reference_instead"] != "handoff":
            reference_did = "replied first"
    elif change_kinds == {"extra"} and reference_did and not timing:
        text = f"calls {tools}"
    else:
        text = "; ".join(_clauses(changes)) + (f", with a write {timing}" if timing else "")
    if candidate_does:
        text += f", and {candidate_does}"
    return f"{text}, where {reference} {reference_did}" if reference_did else text


def _clauses(changes: list[Row]) -> list[str]:
    clauses = []
    tools: dict[str, list[str]] = defaultdict(list)
    for change in changes:
        if change["change"] == "arguments":
            names = listed(change["arguments"]) or "arguments"
            clauses.append(f"calls {change['tool']} with different {names}")
        else:
            tools[change["change"]].append(change["tool"])
    return clauses + [
        words.format(tools=listed(tools[kind])) for kind, words in _CHANGES.items() if kind in tools
    ]
