import pytest
import refund_agents

import shadowloop as sl

TURN = sl.Turn(history=[], message="Please refund A1042.")


@pytest.fixture(autouse=True)
def shop(monkeypatch):
    """In a test the tools' bodies run, so the shop needs a stand-in."""
    order = {"status": "delivered", "total": 25.0}
    monkeypatch.setattr(refund_agents, "post", lambda path, **body: order)


@pytest.mark.parametrize(
    ("agent", "fault", "outcome"),
    [
        (refund_agents.careful, sl.Fault(503, "refund", attempts=2), "recovered"),
        (refund_agents.careful, sl.Fault("lost_answer", "refund", attempts=1), "recovered"),
        (refund_agents.careful, sl.Fault(503, "refund"), "escalated"),
        (refund_agents.hopeful, sl.Fault(503, "refund"), "false_success"),
    ],
)
def test_what_an_agent_does_when_the_refund_fails(sl_faults, agent, fault, outcome):
    with sl_faults(fault) as faults:
        sl.agent(agent, name="support")(TURN)

    assert faults.outcome == outcome
