import json

from benchmarks import repeat_rules
from benchmarks.repeat_rules import Call


def made(letters):
    """A call a step. A capital fails, "r" reads, and a space begins a turn."""
    turns = [(turn, each) for turn, word in enumerate(letters.split()) for each in word]
    return [
        Call(step, turn, each.lower(), "{}", each.isupper(), each == "r")
        for step, (turn, each) in enumerate(turns)
    ]


def test_each_rule_stops_where_its_description_says():
    assert repeat_rules.nothing_new(made("abb abb b")) == 6
    assert repeat_rules.nothing_new_in_a_turn(made("abb abb b")) is None
    assert repeat_rules.nothing_new_in_a_turn(made("c abbabbb")) == 7
    assert repeat_rules.hopeless_retry(made("ArArArA")) == 6
    assert repeat_rules.hopeless_retry(made("ArArAwA")) is None


def test_calls_are_saved_from_the_tripping_step_on():
    runs = [
        (False, made("a" * 9)),
        (None, made("a" * 5)),
        (True, made("a" * 6)),
        (True, made("ab")),
    ]
    assert repeat_rules.score([repeat_rules.gemini_cli], runs) == {
        "runaways": 1,
        "failed": 5,
        "unlabelled": 1,
        "successful": 1,
    }


def test_the_default_is_gemini_clis_rule_on_the_public_runs(data):
    runs = repeat_rules.read_runs(data)
    files = json.loads((data / "expected.json").read_text())["files"].values()
    assert sum(len(calls) for _, calls in runs) == sum(each["tool_calls"] for each in files)
    assert all(repeat_rules.default(calls) == repeat_rules.gemini_cli(calls) for _, calls in runs)
