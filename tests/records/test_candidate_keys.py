"""The keys of candidates, controls, tolerances and judges."""

import re
import tomllib

import pytest

from shadowloop.records.errors import InputError
from shadowloop.server.config.candidates import AS_RECORDED
from shadowloop.server.config.root import parse_config


def config(text):
    return parse_config(tomllib.loads(f"[agents.a]\n{text}"))


def agent(text):
    return config(text).agent("a")


def test_each_way_to_write_a_control():
    def controls(value):
        return [
            (control.mode, control.model or control.entry or control.url)
            for control in agent(f"control = {value}").control
        ]

    assert controls("false") == []
    assert controls("true") == [("step", AS_RECORDED)]
    assert controls('{ model = "m" }') == [("step", "m")]
    assert controls('{ url = "http://localhost:1/" }') == [("run", "http://localhost:1")]
    assert controls('[true, "shop:entry"]') == [("step", AS_RECORDED), ("run", "shop:entry")]


def test_an_entry_as_control_is_given_what_the_candidates_are_unless_it_says_otherwise():
    peers = """
        candidates.b = { entry = "b:f", allow = ["b:1"], env = ["KEY"], unconfined = true }
        candidates.c = { entry = "c:f", allow = ["c:1", "b:1"], stand_ins = { mail = "sent" } }
    """
    [shared] = agent(f'control = "a:f"\n{peers}').control
    assert (shared.allow, shared.env, shared.stand_ins) == (
        ("b:1", "c:1"),
        ("KEY",),
        {"mail": "sent"},
    )
    assert not shared.unconfined
    [own] = agent(f'control = {{ entry = "a:f", allow = [] }}\n{peers}').control
    assert (own.allow, own.env) == ((), ("KEY",))


def test_allow_takes_hosts_with_ports_and_addresses():
    written = '["API.example.com:443", "https://example.com/v1", "http://localhost", "[::1]:8080"]'
    candidate = agent(
        f'candidates.c = {{ entry = " shop.v2:entry ", allow = {written} }}'
    ).candidates["c"]
    assert candidate.allow == (
        "api.example.com:443",
        "example.com:443",
        "localhost:80",
        "[::1]:8080",
    )
    assert (candidate.mode, candidate.entry) == ("run", "shop.v2:entry")


@pytest.mark.parametrize(
    ("text", "place", "message"),
    [
        ('candidates.c = { entry = "shop.entry" }', "candidates.c.entry", "write module:function"),
        ('candidates.c = { entry = "a:f", model = "m" }', "candidates.c", 'give one of "model"'),
        ('candidates.c = { model = "m", allow = ["a:1"] }', "candidates.c", '"allow" does not go with "model"'),
        ('candidates.c = { entry = "a:f", system_prompt = "x" }', "candidates.c", '"system_prompt" does not go with "entry"'),
        ('candidates.c = { url = "http://a", env = ["X"] }', "candidates.c", '"env" does not go with "url"'),
        ('candidates.c = { entry = "a:f", folder = "x" }', "candidates.c", 'unknown key "folder"'),
        ('candidates.c = { entry = "a:f", allow = ["example.com"] }', "candidates.c.allow", "one host and its port"),
        ('candidates.c = { entry = "a:f", allow = ["*.example.com:443"] }', "candidates.c.allow", "one host and its port"),
        ('candidates.c = { entry = "a:f", allow = ["a:99999"] }', "candidates.c.allow", "out of range"),
        ('candidates.c = { entry = "a:f", allow = "a:1" }', "candidates.c.allow", "should be a list"),
        ("control = [true, true]", "control", "at most one control"),
        ("control = { sample = 0.5 }", "control", "takes the runs that the candidates take"),
        ('control = { url = "http://a", sample = 0.5 }', "control", "takes the runs that the candidates take"),
        ('control = "v1"', "control[0].entry", "write module:function"),
        ("tolerances = { amount = 1 }", "tolerances", 'as in "*.amount"'),
        ('tolerances = { "a.b" = -1 }', "tolerances", '"a.b" takes an amount'),
        ('tolerances = { "a.b" = true }', "tolerances", '"a.b" takes an amount'),
        ('tolerances = { "a.b" = inf }', "tolerances", '"a.b" takes an amount'),
        ('tolerances = { "a.b" = "1e999%" }', "tolerances", '"a.b" takes an amount'),
        ('tolerances = { "a.b" = "2 percent" }', "tolerances", '"a.b" takes an amount'),
        ('comparator = "mine.py"', "comparator", "write module:function"),
        ("judge = {}", "judge.model", "is missing"),
        ('judge = { model = "j", instruction = "x" }', "judge", 'did you mean "instructions"'),
        ('judge = { model = "j", concurrency = 0 }', "judge.concurrency", "greater than or equal to 1"),
        ('judge = { model = "j", parameters = { tools = [] } }', "judge.parameters", '"tools" cannot be'),
    ],
)  # fmt: skip
def test_a_mistake_is_named_with_its_place(text, place, message):
    with pytest.raises(InputError, match=f'"agents.a.{re.escape(place)}".*{re.escape(message)}'):
        config(text)


def test_only_what_decides_a_verdict_changes_the_judgement():
    def judgement(keys):
        return config(f'judge = {{ model = "j", {keys} }}').judgement

    plain = judgement("concurrency = 8")
    running = (
        'budget_usd_per_day = 1, concurrency = 2, timeout_s = 3, retries = 0, api_key_env = "K"'
    )
    assert judgement(running) == plain
    deciding = ['instructions = "x"', 'base_url = "http://a"', "parameters = { seed = 1 }"]
    others = [config("").judgement, config('judge = { model = "k" }').judgement]
    assert len({plain, *others, *map(judgement, deciding)}) == 6
