"""The README's program and configuration, as a new user runs them, reach a verdict."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import httpx

from tests.support.chats import calls, says, usage
from tests.support.manual import examples
from tests.support.processes import Serve, eventually, shadowloop

CONVERSATIONS = 200
REFUSAL = "I am sorry, but I cannot help with that."
# The program's last line is its one conversation. These are the others.
MORE_TRAFFIC = f"""
from concurrent.futures import ThreadPoolExecutor
with ThreadPoolExecutor(8) as pool:
    list(pool.map(handle, (f"Where is order B{{n}}?" for n in range({CONVERSATIONS - 1}))))
"""


def in_readme(language, holding):
    [example] = (example for example in examples(language, holding) if example.page == "README.md")
    return example.text


def judged(question):
    if "replies" in question:
        return "different" if REFUSAL in question["replies"] else "same"
    return "second" if REFUSAL in question["first"] else "first"


def answer(body):
    """gpt-5.4-mini decides as the live model does, in its own words. gpt-5.4-nano refuses."""
    model, messages = body["model"], body["messages"]
    if "tools" not in body:
        verdict = judged(json.loads(messages[-1]["content"]))
        reply = says(json.dumps({"reason": "Only a refusal differs.", "verdict": verdict}))
    else:
        order = re.search(r"[AB]\d+", messages[0]["content"])[0]
        if model == "gpt-5.4-nano":
            reply = says(REFUSAL)
        elif messages[-1]["role"] == "user":
            reply = calls(("get_order", {"order_id": order}))
        elif model == "gpt-5.4-mini" and order.endswith("7"):
            reply = says(f"Your parcel, {order}, is on its way to you.")
        else:
            reply = says(f"Order {order} has shipped.")
    return reply | {"usage": usage(100, 10)}


def test_an_equal_model_is_promoted_and_a_bad_one_rejected(models, tmp_path):
    models.answer = answer
    mini = in_readme("toml", "candidates.mini") + f'base_url = "{models.url}"\n'
    # A rejection takes far fewer conversations than a promotion, so a sample saves time.
    nano = mini.replace("mini", "nano") + "sample = 0.2\n"
    Path("shadowloop.toml").write_text(mini + nano)
    Path("agent.py").write_text(in_readme("python", "def handle") + MORE_TRAFFIC)
    env = os.environ | {"OPENAI_API_KEY": "none", "OPENAI_BASE_URL": models.url}

    with Serve(tmp_path / ".shadowloop", env=env) as server:
        env["OTEL_EXPORTER_OTLP_ENDPOINT"] = server.url
        subprocess.run([sys.executable, "agent.py"], env=env, check=True)

        def is_decided(candidate):
            names = {"agent": "support", "candidate": candidate}
            gate = httpx.get(f"{server.url}/gate", params=names, timeout=60).json()
            return gate["verdict"] != "hold"

        eventually(lambda: is_decided("mini") and is_decided("nano"), 120, pause_s=2)
        promoted = shadowloop("gate", "--agent", "support", "--candidate", "mini", status=0)
        shadowloop("gate", "--agent", "support", "--candidate", "nano", status=1)

    assert "There is no control" not in promoted.stdout
    assert "No judge" not in promoted.stdout
