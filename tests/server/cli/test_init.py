"""`shadowloop init`, from a store to a file."""

import json
import re
import tomllib
from pathlib import Path

import pytest

from shadowloop.formats.apis import CODECS, dump_request
from shadowloop.records.errors import InputError
from shadowloop.records.messages import Message, Prompt, Text
from shadowloop.server.cli import initializing
from shadowloop.server.config.file import load_config
from shadowloop.server.inference import traffic
from shadowloop.server.shadowing.doctor import diagnose
from tests.support.commands import output_of

TOOLS = [
    {"name": "peruse", "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}},
    {"name": "get_seat", "annotations": {"destructiveHint": True}},
]


def chat(case, tool, result="fine", agent="shop"):
    call = {"id": "1", "type": "function", "function": {"name": tool, "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "Hello", "timestamp": 1_700_000_000 + case},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": result},
    ]
    return {"agent": agent, "case": str(case), "tools": TOOLS, "messages": messages}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_written_file_classifies_the_stored_calls(workspace, monkeypatch, caplog):
    def problems():
        return str([agent.problems for agent in diagnose(workspace.warehouse).agents])

    # The sample is smaller than the store, and the rare tool and the failure are the oldest.
    monkeypatch.setitem(traffic.SAMPLE_LIMITS, "conversations", 6)
    common = [chat(case, "get_seat") for case in range(2, 12)]
    workspace.add_transcripts(chat(0, "get_order", "Error: no"), chat(1, "peruse"), *common)
    assert "shadowloop init" in problems()

    with caplog.at_level("INFO", "shadowloop"):
        output_of("init", *workspace.options)
    workspace.configure(Path("shadowloop.toml").read_text())

    assert "shop: 2 reads, 1 write and 0 handoffs, from 6 conversations." in caplog.text
    assert "shadowloop shadow --agent shop" in caplog.text
    assert workspace.rows("SELECT DISTINCT tool, effect, failed FROM tool_calls ORDER BY 1") == [
        ("get_order", "read", True),
        ("get_seat", "write", False),
        ("peruse", "read", False),
    ]
    assert "shadowloop init" not in problems()


def test_one_agent_can_be_printed(workspace):
    workspace.add_transcripts(chat(0, "get_order"), chat(0, "get_order", agent="desk"))
    command = "init", "--output", "-", *workspace.options

    assert list(tomllib.loads(output_of(*command, "--agent", "desk"))["agents"]) == ["desk"]
    assert not Path("shadowloop.toml").exists()
    with pytest.raises(InputError, match='did you mean "desk"'):
        output_of(*command, "--agent", "dusk")


def test_with_no_store_it_writes_examples_that_load():
    output_of("init")
    written = Path("shadowloop.toml")

    assert load_config(written).agent("support").read_tools == ()
    assert not Path(".shadowloop").exists()
    written.write_text(re.sub(r"(?m)^# ", "", written.read_text()))
    assert list(load_config(written).agent("support").candidates) == ["next"]


@pytest.mark.parametrize("is_link", [False, True])
@pytest.mark.parametrize("comes_late", [False, True])
def test_nothing_is_overwritten(is_link, comes_late, monkeypatch):
    path = Path("shadowloop.toml")

    def create(*_):
        path.symlink_to("elsewhere") if is_link else path.write_text("mine")
        return []

    monkeypatch.setattr(initializing, "_infer", create) if comes_late else create()

    with pytest.raises(InputError, match="--output FILE"):
        output_of("init")
    assert not Path("elsewhere").exists()
    assert is_link or path.read_text() == "mine"


@pytest.mark.parametrize("api", CODECS)
def test_annotations_are_not_sent_to_a_candidate(api):
    prompt = Prompt((Message("user", (Text("Hello"),)),), json.dumps(TOOLS))

    sent = repr(dump_request(api, prompt, "model"))

    assert "peruse" in sent
    assert "Hint" not in sent
