import json

import httpx
from typer.testing import CliRunner

from shadowloop.server.app.serve import run_server
from shadowloop.server.cli.main import app
from shadowloop.server.pipeline.warehouse import Warehouse
from tests.support import otlp
from tests.support.crashes import OTHER_CONFIG, USERS, expiring
from tests.support.processes import eventually, shadowloop
from tests.support.removal import figures, files_in, holding, populate, turn_spans


def test_a_running_server_expires_and_answers_an_erasure_under_any_configuration(workspace):
    workspace.configure('[store]\nkeep = "30d"')
    expiring(workspace.warehouse)  # so that retention has had its first look
    populate(workspace.warehouse, USERS, lambda chat: 31 if chat == "carol" else 0)

    def left_of(marker):
        try:
            return holding(files_in(workspace.store.root), marker)
        except FileNotFoundError:
            return ["a file that was being replaced"]

    with run_server(workspace.warehouse, 0) as url:
        eventually(lambda: not left_of("carol"), pause_s=0.3)
        workspace.config_file.write_text('[agents.support]\nhandoff_tools = ["escalate"]')
        said = shadowloop("erase", "--user", "user-alice", *workspace.options).stdout
        assert left_of("alice") == []
        assert "Erased 1 conversation, with 2 runs and 1 shadow run:\n  support  alice" in said
        assert "Kafka's topics" in said

        spans = *turn_spans("alice", 2), *turn_spans("dora")
        httpx.post(f"{url}/v1/traces", json=otlp.request(*spans)).raise_for_status()
        eventually(lambda: not left_of("alice"), pause_s=0.3)

    served = figures(workspace.warehouse)
    assert len(served["runs"]) == 3 + 1
    assert served == figures(Warehouse(workspace.store, OTHER_CONFIG))


def test_a_dry_run_removes_nothing_and_compact_merges_what_writers_left(workspace):
    workspace.configure('[store]\nkeep = "30d"')
    populate(workspace.warehouse, USERS, lambda chat: 31 if chat == "carol" else 0)
    before = files_in(workspace.store.root)

    def run(*arguments):
        options = map(str, workspace.options)
        return json.loads(CliRunner().invoke(app, [*arguments, "--json", *options]).stdout)

    planned = run("erase", "--conversation", "alice", "--conversation", "bob", "--dry-run")
    assert planned["facts"] == {"outcome": 2, "review": 2, "run_verdict": 2, "span": 12}
    assert run("compact", "--dry-run", "--trust-clock")["expired"]["conversations"] == 1
    assert files_in(workspace.store.root) == before

    compacted = run("compact", "--trust-clock")
    assert compacted["expired"] == {"conversations": 1, "runs": 2, "shadow_runs": 1, "traces": 2}
    assert [compacted["facts"][when]["files"] for when in ("before", "after")] == [7, 2]
    assert "--conversation ID or --user ID" in str(CliRunner().invoke(app, ["erase"]).exception)


def test_an_erasure_that_finds_nothing_says_what_it_looked_for(workspace):
    populate(workspace.warehouse, USERS, lambda chat: 0)

    def said(*arguments):
        options = map(str, workspace.options)
        return CliRunner().invoke(app, ["erase", *arguments, *options]).stdout.splitlines()[:2]

    assert said("--user", "user-alice", "--agent", "suport") == [
        'The store holds nothing under "user-alice" with the agent "suport".',
        "Other agents were not searched: check the name, or leave out --agent.",
    ]
    assert said("--conversation", "alice,bob") == [
        'The store holds nothing under "alice,bob".',
        "A comma is part of an id: for several ids, repeat the option.",
    ]
