"""The manual's commands that need only a store are run on one."""

import gzip
import json
import re
import shutil
from pathlib import Path

from typer.testing import CliRunner

from shadowloop.server.cli.main import app
from tests.docs.test_commands import COMMANDS, words
from tests.support.chats import transcript
from tests.support.manual import examples

# These need a model, a service or a replay, and have tests of their own that start them.
_NEEDS_MORE = re.compile(r"^(?:serve|demo|replay|scores|judge|shadow)\b|s3://|--cluster|--test")
OFFLINE = [example for example in COMMANDS if not _NEEDS_MORE.search(example.text)]
VERSIONS = [
    ("support", "v1"),
    ("demo-support", "scripted-v1"),
    ("retail", "gpt-4o"),
    ("retail", "gpt-4o-mini"),
]


def test_the_commands_that_need_only_a_store_run_in_the_manuals_order(workspace, monkeypatch):
    monkeypatch.setenv("SHADOWLOOP_STORE", str(workspace.store.root))
    refunds = [
        transcript(
            ("refund", {"order_id": number}), agent=agent, version=version, case=f"c-{number}"
        )
        for agent, version in VERSIONS
        for number in range(3)
    ]
    workspace.add_transcripts(*refunds)
    (workspace.folder / "decisions.csv").write_text(examples("csv", "tool")[0].text)
    dialogue = json.dumps(transcript(agent="helpdesk", source="human")).encode()
    (workspace.folder / "helpdesk-operators.jsonl.gz").write_bytes(gzip.compress(dialogue))
    (workspace.folder / "retail-gpt-4o.jsonl.gz").write_bytes(
        gzip.compress(json.dumps(refunds[-4]).encode())
    )
    # Erasing comes last, since it takes runs away.
    for example in sorted(
        OFFLINE, key=lambda one: (one.text.startswith("erase"), one.page, one.line)
    ):
        if example.text.startswith("suite") and "--refresh" not in example.text:
            shutil.rmtree("suite", ignore_errors=True)
        if example.text.startswith("init"):
            Path("shadowloop.toml").unlink(missing_ok=True)

        done = CliRunner().invoke(app, words(example))

        undecided = 3 if example.text.startswith(("gate", "drift")) else 0
        assert done.exit_code in (0, undecided), f"{example}: {done.exception!r} {done.output}"
