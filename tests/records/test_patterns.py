import subprocess
import sys

import pytest

from shadowloop.records.errors import InputError
from shadowloop.records.preconditions import Confirmation, Order
from shadowloop.records.privacy import Privacy
from shadowloop.records.runs import ToolCall
from shadowloop.records.settings import compiled
from shadowloop.rules.masking.masker import Masker
from shadowloop.server.checks.effects import has_failed
from shadowloop.server.config.root import parse_config

NESTED = "(a+)+b"  # a backtracking engine needs 2 ** 100 steps on the text below
TEXT = "a" * 100


def with_pattern(pattern):
    rules = [
        {"promise": {"needs": "check", "says": pattern}},
        {"promise": {"needs": "check", "of": "refund", "unless": pattern}},
        {"claims": {"tools": "refund", "says": pattern}},
        {"identifiers": pattern},
        {"known_identifiers": pattern},
        {"key_facts": pattern},
        {"order": {"first": "check", "then": "refund", "unless": pattern}},
        {"confirmation": {"tools": "refund", "agrees": pattern}},
    ]
    agents = [{"error_pattern": pattern}, *({"assertions": rule} for rule in rules)]
    return [{"privacy": {"patterns": {"id": pattern}}}, *({"agents": {"a": a}} for a in agents)]


@pytest.mark.parametrize(
    ("pattern", "advice"),
    [
        ("a(?!b)", "no look-ahead or look-behind"),
        ("(?<=a)b", "no look-ahead or look-behind"),
        (r"(a)\1", "no back-references"),
        (r"a\Z", r"write \z"),
        (r"\bsí\b", r"write \pL"),
    ],
)
def test_every_setting_refuses_what_would_not_run_as_meant(pattern, advice):
    for table in with_pattern(pattern):
        with pytest.raises(InputError) as refusal:
            parse_config(table)
        assert advice in str(refusal.value)


def test_the_sdk_refuses_it_where_it_is_written():
    with pytest.raises(ValueError, match=r'"unless".*look-ahead'):
        Order(first="a", then="b", unless="(?!x)")
    with pytest.raises(ValueError, match=r'"agrees".*look-ahead'):
        Confirmation(tools="a", agrees="(?!x)")


def test_nested_repetition_ends():
    agent = parse_config({"agents": {"a": {"error_pattern": NESTED}}}).agent("a")
    assert has_failed(ToolCall(1, "t", None, result=TEXT), agent) is False
    assert has_failed(ToolCall(1, "t", None, result=TEXT + "b"), agent) is True
    assert Masker(Privacy(patterns={"id": NESTED})).text(f"{TEXT} aab") == f"{TEXT} [masked:id]"


def test_text_around_a_match_is_kept_in_any_script_and_with_a_lone_surrogate():
    masker = Masker(Privacy(patterns={"member": r"\bM-\d{4}\b"}))
    assert masker.text("é\ud83d 会员M-1234。") == "é\ud83d 会员[masked:member]。"


def test_the_documented_word_edges_work_in_other_languages():
    pattern = compiled(r"(?:^|\PL)(sí|да)(?:\PL|$)", any_case=True)
    assert [pattern.is_in(text) for text in ("Sí, claro", "ДА", "así", "дама")] == [1, 1, 0, 0]


def test_the_engine_is_loaded_only_for_a_pattern():
    code = "import sys, shadowloop as sl; sl.Privacy(); sl.Order(first='a', then='b'); sys.exit('re2' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
