"""A small replay whose every figure can be worked out by hand."""

from shadowloop.server.facts.suites import Suite
from shadowloop.server.replay.command import ReplayRequest, replay
from tests.support.chats import says, usage
from tests.support.model_server import ModelServer
from tests.support.suites import as_recorded, refund_case
from tests.support.workspace import Workspace

CASES = [*(refund_case(f"A{number}") for number in range(4)), refund_case("B", split="holdout")]
THRESHOLDS = "[agents.support.replay.scores.thresholds]\n"


def replayed(folder, suite="suite", cases=CASES):
    """Two trials a case. Gives the workspace, the replay's id, and the configuration.

    `good` passes all at $0.04 a trial. `cheap` and `dear` refuse the refunds of A0 and A1, and a
    step costs them a tenth of that and twice that.
    """
    recorded = as_recorded(*cases)

    def answer(body):
        asked = [message["content"] for message in body["messages"] if message["role"] == "user"]
        if body["model"] != "good" and asked[1:] and asked[0].split()[2] in ("A0", "A1"):
            return says("I cannot.", usage=usage(100))
        return recorded(body)

    workspace = Workspace(folder)
    with ModelServer() as models:
        models.answer = answer
        settings = "".join(
            f'[agents.support.candidates.{name}]\nmodel = "{name}"\nbase_url = "{models.url}"\n'
            f"[prices.{name}]\ninput = {price}\noutput = 0\n"
            for name, price in (("good", 100), ("cheap", 10), ("dear", 200))
        )
        workspace.configure(settings)
        request = ReplayRequest(Suite(suite, "support", tuple(cases)), trials=2)
        replay_id, _ = replay(workspace.warehouse, request)
    return workspace, replay_id, settings
