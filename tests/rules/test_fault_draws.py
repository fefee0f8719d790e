from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shadowloop.records.faults import KINDS, Fault
from shadowloop.rules.faults import draw_fault
from shadowloop.sdk.candidate.faults import FaultInjector
from shadowloop.server.config.replay import FaultSettings
from shadowloop.server.config.root import AgentConfig
from shadowloop.server.replay.conditions import fault_conditions


def drawn(faults, effect="write", tool="refund", calls=2000):
    draws = (draw_fault(faults, "seed", (tool, str(number)), effect, 1) for number in range(calls))
    return [drawn for drawn in draws if drawn]


@pytest.mark.parametrize(("effect", "unfit"), [("read", "lost_answer"), ("write", "empty")])
def test_the_default_mix_has_every_kind_and_hits_its_share_of_calls(effect, unfit):
    for condition, rate in zip(fault_conditions(FaultSettings()), (0.1, 0.25, 0.5), strict=True):
        kinds = Counter(fault.kind for fault, _ in drawn(condition.faults, effect))

        assert set(kinds) == set(KINDS) - {unfit}
        assert kinds.total() / 2000 == pytest.approx(rate, abs=0.035)


def test_latency_is_spread_by_its_jitter_and_yields_to_other_faults():
    draws = drawn([Fault("latency", seconds=2, jitter=0.25), Fault(500, rate=0.2)])

    seconds = [seconds for fault, seconds in draws if fault.kind == "latency"]
    assert (len(draws), len(seconds)) == (2000, pytest.approx(1600, abs=60))
    assert 1.5 <= min(seconds) < 1.55 and 2.45 < max(seconds) <= 2.5


def test_a_handoff_gets_only_a_fault_that_names_it():
    assert drawn([Fault(500)], "handoff", "transfer", calls=5) == []
    assert len(drawn([Fault(500, "transfer")], "handoff", "transfer", calls=5)) == 5


@given(st.lists(st.sampled_from("abcd"), max_size=20), st.randoms(), st.text())
def test_the_order_of_calls_does_not_change_what_each_gets(orders, random, seed):
    def met(orders):
        injector = FaultInjector([Fault(500, rate=0.3), Fault(429, rate=0.3)], seed, AgentConfig())
        struck = [
            (order, injector.draw("refund", f'{{"id": "{order}"}}', "write")) for order in orders
        ]
        return sorted(struck, key=lambda pair: pair[0])

    assert met(orders) == met(random.sample(orders, len(orders)))
