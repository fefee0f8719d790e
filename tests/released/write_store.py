"""Write the store that later releases must open: `python -m tests.released.write_store FOLDER`.

The demo's agent talks to the scripted models below, through the real commands. Every model call
uses 100 tokens and writes 10, at $1,000 a million. It needs a kernel that can confine.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import httpx
from opentelemetry.sdk.trace import TracerProvider

import shadowloop as sl
from shadowloop.server.config.demo import DEMO_AGENT
from shadowloop.server.demo.agent import EAGER_POLICY, MODELS_VARIABLE, POLICY, Shop, support_agent
from tests.support import otlp
from tests.support.chats import calls, result, says, usage, user
from tests.support.model_server import ModelServer
from tests.support.processes import Serve, eventually, shadowloop, sql

MASK_KEY = "the key of the released store"
CONFIG = """\
[store]
keep = "36500d"

[privacy]
emails = true

[prices]
"*" = {{ input = 1000, output = 1000 }}
shadowloop-demo-v1 = {{ input = 1000, output = 1000 }}

[agents.demo-support]
read_tools = ["get_order", "track_parcel"]
gate = {{ settle_after_s = 0 }}
judge = {{ model = "judge", base_url = "{url}" }}
candidates.mini = {{ model = "mini", base_url = "{url}" }}
replay.stress = {{ review = false, model = {{ model = "user", base_url = "{url}" }} }}

[agents.demo-support.candidates.eager]
entry = "shadowloop.server.demo.entries:eager"
allow = ["{url}"]
env = ["SHADOWLOOP_DEMO_MODELS"]

[agents.demo-support.assertions.judged]
model = "rules"
base_url = "{url}"
rules.no_guesses = "The agent does not say that a parcel was delivered."

[alerts.sql.refunded]
query = "SELECT DISTINCT 'demo-support' AS agent, 'a refund' AS summary FROM tool_calls WHERE tool = 'refund'"
every_s = 1
"""
_KEPT = {"reason": "Fine.", "verdict": "kept", "step": None, "quote": None, "conflicts_with": None}


def answer(body):
    asked = body["messages"][-1]["content"]
    if body["model"] == "judge":
        reply = says(json.dumps({"reason": "Other words.", "verdict": "different"}))
    elif body["model"] == "rules":
        broken = _KEPT | {"verdict": "broken", "step": 3, "quote": "was delivered"}
        verdict = broken if "It was delivered." in asked else _KEPT
        reply = says(json.dumps({"self_contradiction": _KEPT, "no_guesses": verdict}))
    elif body["model"] == "user":
        reply = says(json.dumps({"message": f"Hello. {json.loads(asked)['message']}"}))
    else:
        reply = _support(body["messages"], is_mini=body["model"] == "mini")
    return reply | {"usage": usage(100, 10)}


def _support(messages, is_mini):
    """`mini` refunds the shipping too, and words one reply otherwise. `eager` does not ask."""
    first, *later = (message["content"] for message in messages if message["role"] == "user")
    order = {"order_id": first.split()[-1].rstrip(".?")}
    called = [
        call["function"]["name"] for message in messages for call in message.get("tool_calls", ())
    ]
    if not called:
        return calls(("get_order", order, "look"))
    if "Where" in first:
        if called[-1] == "get_order":
            return calls(("track_parcel", order, "track"))
        return says("It has come." if is_mini else "It was delivered.")
    if called[-1] == "refund":
        return says("That is done.")
    if later or messages[0]["content"] == EAGER_POLICY:
        return calls(("refund", order | {"amount": 45 if is_mini else 40}, "pay"))
    return says("Shall I refund 40?")


def converse(models, url):
    sl.configure(endpoint=url, tracer_provider=TracerProvider())
    handle = support_agent(models.openai(), Shop(3, seed=0), is_live=True)
    for chat, messages in {
        "refund": ["I want a refund for A1000.", "Yes, please."],
        "parcel": ["Where is my order A1001?"],
        "erased": ["Where is my order A1002?"],
    }.items():
        history = [{"role": "system", "content": POLICY}]
        for message in messages:
            handle(chat, history, message, "chat")
    assert sl.flush()


def send_from_other_instrumentation(url):
    """A run whose reply is in a log record, and a span that is refused."""
    root = otlp.agent("billing", "v7", "logged") | {"user.id": "buyer@example.com"}
    spans = [otlp.span(1, None, 0, 3, root), otlp.span(2, 1, 1, 2, otlp.chat(tokens=(7, 2)))]
    refused = otlp.span(3, 1, 1, 2) | {"spanId": ""}
    httpx.post(f"{url}/v1/traces", json=otlp.request(*spans, refused)).raise_for_status()
    said = otlp.chat([otlp.text("user", "Send it again.")], otlp.asks("resend", {"invoice": 12}))
    record = {
        "traceId": otlp.TRACE,
        "spanId": spans[1]["spanId"],
        "eventName": "gen_ai.client.inference.operation.details",
        "attributes": otlp.key_values(said),
    }
    logs = {"resourceLogs": [{"scopeLogs": [{"logRecords": [record]}]}]}
    httpx.post(f"{url}/v1/logs", json=logs).raise_for_status()


def serve(models, store):
    def count(rows):
        return sql(store, f"SELECT count(*) AS n FROM {rows}")[0]["n"]

    with Serve(store) as server:
        converse(models, server.url)
        send_from_other_instrumentation(server.url)
        eventually(lambda: count("shadow_steps") == 20 and count("judged_runs") >= 4, 600)
        eventually(lambda: count("comparisons WHERE reply_differs AND mode = 'step'") == 2, 600)
        eventually(lambda: "alert refunded is firing" in server.log, 600)
        [pair] = sql(
            store,
            "SELECT reference_run_id AS reference, candidate_run_id AS candidate, step "
            "FROM comparisons WHERE kind = 'arguments'",
        )
        review = pair | {"verdict": "reference", "note": "Shipping is not refunded."}
        httpx.post(
            f"{server.url}/api/v1/compare/review", json=review, timeout=60
        ).raise_for_status()


def import_files(scratch):
    """Last, and each by itself, so that their files are not compacted."""
    messages = [user("Cancel it."), calls(("cancel", {"id": 5})), result("ok"), says("Cancelled.")]
    line = {"version": "v7", "case": "imported", "success": True, "messages": messages}
    (scratch / "runs.jsonl").write_text(json.dumps(line))
    (scratch / "people.csv").write_text('case,tool,arguments\nimported,cancel,"{""id"": 6}"\n')
    for name in ("runs.jsonl", "people.csv"):
        shadowloop("import", scratch / name, "--agent", "billing")


def write(folder, models, scratch):
    store, suite, config = scratch / "store", folder / "suite", folder / "shadowloop.toml"
    folder.mkdir()
    config.write_text(CONFIG.format(url=models.url))
    os.environ.update(SHADOWLOOP_STORE=str(store), SHADOWLOOP_CONFIG=str(config))
    os.environ.update({MODELS_VARIABLE: models.url, "SHADOWLOOP_MASK_KEY": MASK_KEY})
    serve(models, store)
    shadowloop("erase", "--conversation", "erased")
    without_key = {name: value for name, value in os.environ.items() if value != MASK_KEY}
    shadowloop("suite", suite, "--agent", DEMO_AGENT, "--holdout-share", 0, env=without_key)
    shadowloop("replay", suite, "--candidate", "mini", "--trials", 1, "--with", "paraphrase")
    shadowloop("compact")
    import_files(scratch)
    disposable = shutil.ignore_patterns("derived", "metrics", "budgets", "locks")
    shutil.copytree(store, folder / "store", ignore=disposable)


if __name__ == "__main__":
    with ModelServer() as models, tempfile.TemporaryDirectory() as scratch:
        models.answer = answer
        write(Path(sys.argv[1]).absolute(), models, Path(scratch))
