import os

import httpx
import pytest

from shadowloop.server.app.serve import run_server
from tests.support.processes import Serve

REFUND = {"agent": "support", "case": 17, "tool": "refund", "arguments": {"password": "hunter22"}}
CALLS = "SELECT case_id, tool, arguments FROM runs LEFT JOIN tool_calls USING (run_id) ORDER BY ALL"


@pytest.fixture
def route(workspace):
    with run_server(workspace.warehouse, 0) as url:
        yield f"{url}/v1/decisions"


def test_a_retried_request_changes_nothing_and_a_later_action_joins_the_run(workspace, route):
    batch = [REFUND, REFUND, {"agent": "support", "case": "18", "tool": None}]
    for _ in range(2):
        assert httpx.post(route, json=batch).json() == {"cases": 2}
    httpx.post(route, json={"agent": "support", "case": "17", "tool": "close"})

    close, first, second, nothing = workspace.rows(CALLS)
    assert (close, nothing) == (("17", "close", None), ("18", None, None))
    assert first == second
    assert "[masked:" in first[2]
    assert workspace.value("SELECT count(*) FROM runs") == 2


def test_what_was_acknowledged_survives_a_kill(workspace):
    serve = Serve(workspace.store.root)
    try:
        status = httpx.post(f"{serve.url}/v1/decisions", json=REFUND).status_code
    finally:
        serve.kill()

    assert (status, workspace.value("SELECT tool FROM tool_calls")) == (200, "refund")


def test_a_bad_request_is_explained_and_stores_nothing(workspace, route):
    as_json = {"content-type": "application/json"}
    for request, status, cause in [
        ({"json": [REFUND, {"agent": "a", "case": "b"}]}, 400, 'entry 2 of the list: "tool" is'),
        ({"json": REFUND | {"args": {}}}, 400, '"args"'),
        ({"json": REFUND | {"case": " "}}, 400, '"case"'),
        ({"json": REFUND | {"arguments": [1]}}, 400, "a JSON object"),
        ({"content": b"{", "headers": as_json}, 400, "not valid JSON"),
        ({"json": REFUND, "headers": {"content-type": "text/plain"}}, 415, "application/json"),
        ({"json": REFUND | {"case": "x" * 2**20}}, 413, "over 1 MiB"),
    ]:
        response = httpx.post(route, **request)
        assert response.status_code == status
        assert cause in response.json()["message"]

    assert workspace.rows(CALLS) == []


def test_a_store_that_cannot_be_synced_is_not_acknowledged(route, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patched:
        patched.setattr(os, "fsync", full)
        response = httpx.post(route, json=REFUND)

    assert (response.status_code, response.headers["retry-after"]) == (503, "1")
