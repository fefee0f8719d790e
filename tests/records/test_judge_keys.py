import pytest

from shadowloop.records.errors import InputError
from shadowloop.server.config.candidates import Candidate, Judge
from shadowloop.server.config.root import parse_config


def judged(**keys):
    table = {"agents": {"a": {"assertions": {"judged": {"model": "j", **keys}}}}}
    return parse_config(table).agent("a").assertions.judged


def test_definitions_that_stores_already_hold_keep_their_digests():
    keys = {
        "model": "m",
        "base_url": "http://127.0.0.1:9/v1",
        "api": "responses",
        "parameters": {"temperature": 0},
        "drop_parameters": ["store"],
    }
    assert Candidate(**keys).definition == "60dfc491e45e9d1e5c5ab06f"
    assert Judge(**keys, instructions="Dates count.").definition == "4cf60986bf7b3b2194e0c300"


def test_only_what_decides_the_verdicts_is_an_edit():
    rules = {"a": "One.", "b": "Two."}
    definition = judged(rules=rules).definition
    moved = {"b": " Two.\n", "a": "One.", "c": False}
    assert judged(rules=moved, sample=0.5, retries=0).definition == definition
    for edit in ({"self_contradiction": False}, {"instructions": "Be strict."}, {"model": "k"}):
        assert judged(rules=rules, **edit).definition != definition


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rule": {}}, 'did you mean "rules"'),
        ({"rules": ["Be kind."]}, "a table of named rules"),
        ({"rules": {"kind": " "}}, '"kind" takes up to 2,000 characters'),
        ({"rules": {"be kind": "Be kind."}}, 'the name "be kind"'),
        ({"rules": {"self_contradiction": "None."}}, "is built in"),
        ({"self_contradiction": False}, "nothing to judge"),
        ({"parameters": {"messages": []}}, "cannot be a parameter"),
    ],
)
def test_a_mistake_is_named_with_its_place(keys, message):
    with pytest.raises(InputError, match=f"agents.a.assertions.judged.*{message}"):
        judged(**keys)
