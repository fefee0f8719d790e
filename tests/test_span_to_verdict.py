"""One path through everything: the SDK, OTLP, the store, a live shadow, and the gate."""

import json

from opentelemetry.sdk.trace import TracerProvider

import shadowloop as sl
from shadowloop.server.app.serve import run_server
from shadowloop.server.report.frames import Frames
from tests.support.chats import calls, says, schema
from tests.support.commands import output_of
from tests.support.loops import loop, scripted
from tests.support.processes import eventually

CONVERSATIONS = 40
TOOLS = [schema("get_order", "order_id"), schema("refund", "order_id")]
LOOK_UP, REFUND = (calls((tool, {"order_id": "A17"})) for tool in ("get_order", "refund"))
SHIPPED = says("It has shipped.")


@sl.tool(effect="read")
def get_order(order_id):
    return "shipped"


@sl.agent(name="support", version="v1")
def support():
    return loop(scripted(LOOK_UP, SHIPPED), {"get_order": get_order}, tools=TOOLS)


def answer(body):
    """The candidate refunds the order where the live model only reports on it."""
    if body["messages"][-1]["role"] == "user":
        return LOOK_UP
    return REFUND if body["model"] == "mini" else SHIPPED


def test_a_candidate_that_refunds_unasked_on_live_traffic_is_rejected(workspace, models):
    models.answer = answer
    workspace.configure(
        f'[agents.support.candidates.mini]\nmodel = "mini"\nbase_url = "{models.url}"'
    )
    command = "gate", "--agent", "support", "--candidate", "mini", "--json", *workspace.options
    # Both of its steps, for the candidate and for the default control.
    answered = "SELECT count(*) FROM comparisons WHERE mode = 'step'"

    with run_server(workspace.warehouse, 0) as url:
        sl.configure(endpoint=url, tracer_provider=TracerProvider(shutdown_on_exit=False))
        replies = {support() for _ in range(CONVERSATIONS)}
        assert sl.flush()
        eventually(lambda: workspace.value(answered) == 4 * CONVERSATIONS)
        # The default judge answers after the shadows do, and the gate waits for it.
        frames = Frames(workspace.store, workspace.warehouse.config)
        eventually(lambda: frames.gate("support", "mini").verdict != "hold")

    assert replies == {"It has shipped."}
    assert workspace.value(f"{answered} AND extra_writes > 0") == CONVERSATIONS
    gate_result = json.loads(output_of(*command, status=1))
    assert gate_result["verdict"] == "reject"
