"""The public airline trials, dealt out as a reference, its control and two candidates."""

import itertools
import json
from collections import defaultdict

from tests.support.chats import transcript
from tests.support.playback import read_transcripts

_READS = ("get_", "find_", "list_", "search_", "calculate", "think")
HANDOFF = "transfer_to_human_agents"


def trials_by_case(data):
    """Each case's four trials. A trial is its writes and handoffs, and its success."""
    by_case = defaultdict(list)
    for run in read_transcripts(data / "airline-gpt-4o.jsonl.gz"):
        by_case[run["case"]].append((list(_acts(run["messages"])), run["success"]))
    return list(by_case.values())


def deals(data):
    """Every way to give three of a case's trials the three parts."""
    return [deal for trials in trials_by_case(data) for deal in itertools.permutations(trials, 3)]


def dealt(number, deal):
    """`again` is gpt-4o under another name. `idle` is that trial less its writes, with no outcome."""
    reference, control, again = deal
    idle = [call for call in again[0] if call[0] == HANDOFF], None
    parts = [
        ("gpt-4o", 0, reference),
        ("gpt-4o", 1, control),
        ("again", 0, again),
        ("idle", 0, idle),
    ]
    return [
        transcript(*calls, agent="airline", version=name, case=number, trial=trial, success=success)
        for name, trial, (calls, success) in parts
    ]


def _acts(messages):
    """The writes and handoffs that worked. The rest is not compared, and is slow to import."""
    asked = []
    for message in messages:
        asked += [call["function"] for call in message.get("tool_calls") or ()]
        if message["role"] == "tool":
            call = asked.pop(0)
            if not call["name"].startswith(_READS) and not message["content"].startswith("Error"):
                yield call["name"], json.loads(call["arguments"])
