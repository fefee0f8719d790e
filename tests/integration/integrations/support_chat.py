"""One support conversation for attached agents to hold, and the checks that they must pass."""

import os
import subprocess
import sys
from pathlib import Path

from pydantic import BaseModel

import shadowloop as sl
from shadowloop.server.app.serve import run_server
from shadowloop.server.shadowing.backfill import backfill
from tests.support.chats import calls, says, usage
from tests.support.loops import loop
from tests.support.workspace import NO_DEFAULTS

EFFECTS = {"get_*": "read", "refund": "write"}
LOOK_UP = ("get_order", {"order_id": "A17"})
SCRIPT = [
    calls((*LOOK_UP, "c1"), usage=usage(100, 10)),
    calls(("refund", {"order_id": "A17", "amount": 5}, "c2"), usage=usage(120, 11)),
    says("Refunded.", usage=usage(140, 3)),
]
VIEWS = [
    "SELECT version, status, steps, tool_calls, input_tokens, output_tokens FROM runs WHERE agent = '{}'",
    "SELECT step, turn, steps.model, context_tokens, steps.output_tokens, finish_reason FROM steps JOIN runs USING (run_id) WHERE agent = '{}' ORDER BY step",
    "SELECT step, tool, arguments, result, failed, effect, tool_calls.duration_s > 0 FROM tool_calls JOIN runs USING (run_id) WHERE agent = '{}' ORDER BY step",
]


class Verdict(BaseModel):
    refunded: bool


def get_order(order_id: str) -> str:
    """Look an order up."""
    return f"{order_id} was lost"


def refund(order_id: str, amount: int) -> str:
    """Pay back."""
    return f"paid {amount}"


def assert_as_the_plain_loop(recording, models):
    models.answer_in_turn(*SCRIPT)
    create = sl.model(models.openai().chat.completions.create)
    tools = {
        "get_order": sl.tool(get_order, effect="read"),
        "refund": sl.tool(refund, effect="write"),
    }
    sl.agent(loop, name="plain", version="v1")(
        lambda **request: create(model="gpt-4o", **request).model_dump(),
        tools,
    )
    assert recording.rows(VIEWS[0].format("plain")) == [("v1", "ok", 3, 2, 360, 24)]
    for view in VIEWS:
        attached, plain = (recording.rows(view.format(agent)) for agent in ("support", "plain"))
        assert attached == plain, (attached, plain)


def mirrored(recording, models):
    recording.store().configure(
        NO_DEFAULTS
        + f'[agents."*".candidates.mini]\nmodel = "gpt-4o"\nbase_url = "{models.url}"\nconcurrency = 1'
        + '\napi = "chat"'
    )
    models.answer, live = lambda body: says("ok"), len(models.requests)
    backfill(recording.workspace.warehouse, "support", "mini")
    return [without(request, "store") for request in models.requests[live:]]


def without(request, *names):
    return {key: value for key, value in request.items() if key not in names}


def statuses(recording):
    return [row[0] for row in recording.rows("SELECT status FROM runs ORDER BY started_at")]


def runaway_tool(models):
    """Makes the model ask for this tool for ever. The tool counts its calls."""

    def get_order(order_id: str) -> str:
        """Look an order up."""
        get_order.count += 1
        return "try again"

    get_order.count = 0
    models.answer = lambda body: calls((*LOOK_UP, f"c{len(models.requests)}"), usage=usage(9))
    return get_order


def run_script(workspace, models, script, argument):
    """In a process of its own, since instrumentation patches a framework for good.

    Gives what it printed, and the instrumentation scopes of the spans that it made.
    """
    models.answer_in_turn(*SCRIPT)
    scopes_file = workspace.folder / "scopes"
    with run_server(workspace.warehouse, 0) as url:
        settings = {
            "OPENAI_BASE_URL": models.url,
            "OPENAI_API_KEY": "none",
            "OTEL_EXPORTER_OTLP_ENDPOINT": url,
            "SCOPES_FILE": str(scopes_file),
        }
        printed = subprocess.check_output(
            [sys.executable, "-c", _NOTE_SCOPES + script, str(argument)],
            env=os.environ | settings,
            cwd=Path(__file__).parents[3],
            text=True,
            timeout=120,
        )
    return printed, scopes_file.read_text().split()


_NOTE_SCOPES = """
import os
import tests  # for its settings of the garbage collector
from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

class NoteScopes(SpanProcessor):
    def on_end(self, span):
        with open(os.environ["SCOPES_FILE"], "a") as file:
            print(span.instrumentation_scope.name, file=file)

trace.set_tracer_provider(TracerProvider())
trace.get_tracer_provider().add_span_processor(NoteScopes())
"""


def assert_the_examples_rows(workspace):
    runs = workspace.rows(
        "SELECT agent, conversation_id, status, steps, tool_calls, input_tokens, output_tokens FROM runs"
    )
    assert runs == [("support", "chat-1", "ok", 3, 2, 360, 24)], runs
    made = workspace.rows("SELECT step, tool, failed, effect FROM tool_calls ORDER BY step")
    assert made == [(1, "get_order", False, "read"), (2, "refund", False, "write")], made
