"""A pattern of divergence in plain words, as what the candidate does."""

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
    """`pattern` is a row of `patterns.sql`."""
    if pattern["kind"] == "failed":
        return f"gives no answer: {pattern['error']}" if pattern["error"] else "gives no answer"
    if pattern["kind"] == "reply":
        return "says something different"
    reference, changes = pattern["reference"], pattern["changes"]
    theirs = _REFERENCE_INSTEAD.get(pattern["reference_instead"])
    ours = _CANDIDATE_INSTEAD.get(pattern["candidate_instead"])
    timing = _TIMINGS.get(pattern["timing"])
    ways = {change["change"] for change in changes}
    tools = listed([change["tool"] for change in changes])

    if ways == {"missed"} and ours:
        return f"{ours} where {reference} called {tools}" + (f" and {theirs}" if theirs else "")
    if timing and len(changes) == 1 and ways <= {"extra", "moved"}:
        said = f"calls {tools} {timing}"
        if pattern["timing"] == "premature" and pattern["reference_instead"] != "handoff":
            theirs = "replied first"
    elif ways == {"extra"} and theirs and not timing:
        said = f"calls {tools}"
    else:
        said = "; ".join(_clauses(changes)) + (f", with a write {timing}" if timing else "")
    if ours:
        said += f", and {ours}"
    return f"{said}, where {reference} {theirs}" if theirs else said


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
        words.format(tools=listed(tools[way])) for way, words in _CHANGES.items() if way in tools
    ]
