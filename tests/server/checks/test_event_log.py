from hypothesis import given
from hypothesis import strategies as st

from shadowloop.records.events import (
    AssistantMessage,
    Exchange,
    InputMessage,
    PromptEvent,
    ToolCallEvent,
)
from shadowloop.records.messages import PromptView
from shadowloop.records.runs import ToolCall
from shadowloop.server.checks.runner import AssertionRunner, EventLog
from shadowloop.server.config.root import AgentConfig

AGENT = AgentConfig.model_validate(
    {
        "assertions": {
            "order": [{"first": "get_order", "then": "refund"}],
            "confirmation": [{"tools": ["refund"]}],
        }
    }
)
ORDER = '{"order_id": "W1234567"}'
SHOWN = PromptView((), (), 0, None)
EVENTS = st.lists(
    st.sampled_from(
        [
            PromptEvent(1, SHOWN, None, exchange=Exchange("", "yes"), opens_run=True),
            InputMessage(1, "user", "It is order W1234567, and I am ann@example.org."),
            AssistantMessage(1, "Shall I refund it?"),
            AssistantMessage(1, "I have refunded W1234567, and wrote to ann@example.org."),
            ToolCallEvent(ToolCall(1, "get_order", ORDER, "shipped", executed=True)),
            ToolCallEvent(
                ToolCall(1, "refund", ORDER, "Error: timed out", failed=True, executed=True)
            ),
            ToolCallEvent(ToolCall(1, "refund", ORDER, "done", executed=True)),
        ]
    ),
    max_size=8,
)


def found(runner, events):
    runner.process(events)
    return runner.finalize()


@given(EVENTS, st.lists(st.tuples(st.integers(0, 8), EVENTS), min_size=2, max_size=4))
def test_a_runner_for_a_point_has_observed_nothing_of_another_shadow(conversation, shadows):
    event_log = EventLog(AGENT)
    event_log.events += conversation

    for place, played in shadows:
        afresh = AssertionRunner(AGENT, conversation[:place])
        assert found(event_log.up_to(place), played) == found(afresh, played)
