import httpx
import pytest
from starlette.applications import Starlette
from starlette.testclient import TestClient

from shadowloop.server.app.serve import run_server
from shadowloop.server.web.gate_routes import gate_routes
from tests.support.chats import transcript
from tests.support.shadowed import PRIVATE, WRITE


def flagger(**metadata):
    return {"name": "support", "namespace": "shop", "phase": "Progressing", "metadata": metadata}


@pytest.fixture
def client(workspace):
    return TestClient(Starlette(routes=gate_routes(workspace.warehouse)))


def test_argo_gets_200_for_every_verdict_and_each_flagger_hook_for_its_own(workspace):
    acts = {"v1": [WRITE], "good": [WRITE], "bad": [("get", {"who": PRIVATE})] * 6}
    workspace.add_transcripts(
        *(
            transcript(*acts[name], case=n, version=name)
            for name in ("v1", "good")
            for n in range(300)
        ),
        *(transcript(*acts["bad"], case=n, version="bad") for n in range(30)),
    )
    seen = {}
    with (
        run_server(workspace.warehouse, 0) as url,
        httpx.Client(
            base_url=url, headers={"Host": "10.0.0.7"}, trust_env=False, timeout=60
        ) as client,
    ):
        for candidate in ("good", "bad", "absent"):
            names = {"agent": "support", "candidate": candidate}
            argo = client.get("/gate", params=names)
            hooks = [
                client.post(f"/gate/{hook}", json=flagger(**names))
                for hook in ("promote", "rollback")
            ]
            seen[argo.json()["verdict"]] = [response.status_code for response in (argo, *hooks)]
            assert PRIVATE not in argo.text

    assert seen == {"promote": [200, 200, 412], "reject": [200, 412, 200], "hold": [200, 412, 412]}


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b'{"metadata": null}', b'{"metadata": {"candidate": 7}}', b" " * 70_000],
    ids=["empty", "cut", "list", "null", "number", "huge"],
)
def test_a_request_that_names_no_candidate_rolls_nothing_back(client, body):
    response = client.post("/gate/rollback?agent=support", content=body)

    assert response.status_code == 400
    assert response.json()["error"]
