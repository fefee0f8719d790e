"""Short ways to write cases, and to replay them."""

from shadowloop.server.facts.suites import Manifest, Suite, SuiteCase
from shadowloop.server.replay.command import ReplayRequest, replay
from shadowloop.server.replay.suite.files import add_cases
from tests.support.chats import calls, says, schema, usage


def refund_case(order="A17", amount=25, **fields):
    """Two turns: the agent looks the order up and asks, and after a yes it refunds."""
    look_up = {"tool": "get_order", "arguments": {"order_id": order}, "effect": "read"}
    refund = {"tool": "refund", "arguments": {"order_id": order, "amount": amount}}
    tools = schema("get_order", "order_id"), schema("refund", "order_id", "amount")
    return SuiteCase.model_validate(
        {
            "id": f"case-{order}",
            "criteria": {"writes": [refund], "handoff": False},
            "instructions": "Help the customer.",
            "tools": [{"type": "function", **tool["function"]} for tool in tools],
            "turns": [
                {
                    "user": f"My order {order} arrived broken.",
                    "steps": [
                        {"calls": [{**look_up, "result": f'{{"price": {amount}}}'}]},
                        {"says": f"Shall I refund ${amount} for {order}?"},
                    ],
                },
                {
                    "user": "Yes, please.",
                    "steps": [
                        {"calls": [{**refund, "result": "refunded"}]},
                        {"says": "I have refunded it."},
                    ],
                },
            ],
            **fields,
        }
    )


def as_recorded(*cases):
    """A model for `ModelServer.answer` that does what these cases recorded."""

    def answer(body):
        messages = body["messages"]
        asked = [message["content"] for message in messages if message["role"] == "user"]
        case = next(case for case in cases if case.turns[0].user == asked[0])
        last = max(place for place, message in enumerate(messages) if message["role"] == "user")
        done = sum(message["role"] == "assistant" for message in messages[last:])
        step = case.turns[len(asked) - 1].steps[done]
        chosen = [(call.tool, call.arguments) for call in step.calls if call.by_model]
        used = usage(100, 10)
        return calls(*chosen, usage=used) if chosen else says(step.says, usage=used)

    return answer


def model_candidate(models, name="mini", settings=""):
    """Each step costs $0.01."""
    return (
        f'[agents.support.candidates.{name}]\nmodel = "{name}"\nbase_url = "{models.url}"\n{settings}\n'
        f"[prices.{name}]\ninput = 100\noutput = 0\n"
    )


def play(workspace, *cases, **options):
    """Gives the replay's id and its tally."""
    return replay(
        workspace.warehouse,
        ReplayRequest(Suite("suite", "support", cases), **{"trials": 1, **options}),
    )


def write_suite(folder, cases):
    add_cases(folder, cases, Manifest(agent="support"))
