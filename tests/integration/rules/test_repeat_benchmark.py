import json

from benchmarks import repeat_rules
from tests.support.chats import calls, result, user


def made(times, success):
    messages = [user("help"), *[calls(("a", {})), result("same")] * times]
    return repeat_rules.read_run({"messages": messages, "success": success})


def test_calls_are_saved_from_the_tripping_step_on():
    runs = [made(9, False), made(5, None), made(6, True), made(2, True)]
    for rule in repeat_rules.RULES.values():
        totals = repeat_rules.score(rule, runs)
        assert totals == {"runaways": 1, "failed": 5, "unlabelled": 1, "successful": 1}


def test_the_default_stops_every_public_runaway_and_no_successful_run(data):
    runs = repeat_rules.read_runs(data)
    files = json.loads((data / "expected.json").read_text())["files"].values()
    assert sum(len(run.calls) for run in runs) == sum(figures["tool_calls"] for figures in files)
    totals = repeat_rules.score(repeat_rules.default, runs)
    assert (totals["runaways"], totals["successful"]) == (17, 0)
