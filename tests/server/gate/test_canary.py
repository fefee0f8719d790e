import json
from itertools import count

import pytest
from starlette.applications import Starlette
from starlette.testclient import TestClient

from shadowloop.server.alerts.rules.canary import canary
from shadowloop.server.config.candidates import Candidate
from shadowloop.server.gate.query import read_gate
from shadowloop.server.gate.results import GateTarget
from shadowloop.server.gate.rollout.pairs import PairFilter
from shadowloop.server.gate.rollout.summary import read_rollout
from shadowloop.server.web.gate_routes import gate_routes
from tests.support import otlp
from tests.support.chats import transcript
from tests.support.traffic import add_shadows

_NUMBERS = count(1)


def serve(workspace, versions, failing=(), conversation=None):
    """Store a run of each version in turn. In the `failing` ones, a refund raises."""
    spans = []
    for position, version in enumerate(versions):
        number = next(_NUMBERS)
        fields = {"trace": f"{number:032x}"}
        if version in failing:
            fields["status"] = {"code": 2, "message": "KeyError: 'a secret'"}
        agent = otlp.agent(version=version, conversation=conversation and conversation(position))
        history = [otlp.text("user", "hi"), otlp.text("assistant", "hello")] if conversation else []
        reply = otlp.chat([*history, otlp.text("user", "help")], otlp.asks("refund", {}))
        spans += [
            otlp.span(3, 1, number, number + 0.1, reply, trace=fields["trace"]),
            otlp.span(1, 0, number, number + 0.5, agent, **fields),
            otlp.span(2, 1, number + 0.1, number + 0.2, otlp.tool("refund", {}), **fields),
        ]
    workspace.add_spans(*spans)


def gate(workspace, candidate, **options):
    return read_gate(workspace.warehouse, "support", candidate, **options)


def test_a_bad_canary_is_rolled_back_and_stays_rejected(workspace):
    workspace.configure('[agents.support.candidates.mini]\nmodel = "m"\nships_as = "v2"')
    client = TestClient(Starlette(routes=gate_routes(workspace.warehouse)))

    def statuses(**more):
        names = {"agent": "support", "candidate": "mini", **more}
        return [
            client.get(f"/gate/{to}", params=names).status_code for to in ("promote", "rollback")
        ]

    serve(workspace, ["v1"] * 40 + ["v2"] * 30, failing=["v2"])
    result = gate(workspace, "mini")
    now_s = workspace.value("SELECT epoch(max(active_at)) FROM stored.runs") + 5
    rule = workspace.warehouse.config.alerts.rules.canary
    [signal] = canary(workspace.warehouse, "support", rule, now_s)

    assert workspace.value("SELECT reference FROM stored.agents") == "v2"
    assert statuses() == [412, 200]
    assert result.summary.startswith(
        "Roll back mini. v2 (mini) ended in an error in 30 of 30 live conversations, most often "
    )
    assert "with KeyError after an error of refund" in result.summary
    assert "secret" not in json.dumps(result.as_json(), allow_nan=False)
    assert (rule.severity, signal.labels) == ("critical", {"version": "v2"})
    assert not list(canary(workspace.warehouse, "support", rule, now_s + 7200))

    serve(workspace, ["v1"] * 30 + ["v2"])

    assert statuses() == statuses(stage="shadow") == [412, 200]
    assert statuses(stage="other") == [400, 400]
    assert [row["verdict"] for row in workspace.report()["agents"][0]["verdicts"]] == ["reject"]


def test_a_fix_is_compared_with_the_last_version_that_worked(workspace):
    serve(workspace, ["v1"] * 30 + ["v2"] * 25 + ["v3"] * 25, failing=["v2", "v3"])
    third = gate(workspace, "v3")

    assert (third.verdict, third.subject.reference) == ("reject", "v1")
    assert gate(workspace, "v3", reference="v2").verdict == "hold"
    assert gate(workspace, "v1").subject.basis is None


def test_a_run_counts_for_its_own_version_where_versions_share_conversations(workspace):
    versions = ["v1", "v1", "v2"] * 25
    serve(workspace, versions, failing=["v2"], conversation=lambda position: f"c{position // 3}")

    assert "in 25 of 25 live runs" in gate(workspace, "v2").summary


def test_an_earlier_promotion_starts_the_canary_but_does_not_pass_it(workspace):
    workspace.configure(
        "[agents.support.gate]\npromote_below = 0.2\nmax_added_failures = 0.2\n"
        "max_added_trips = 0.2\nmax_added_assertion_failures = 0.2\nmax_handoff_change = 0.2"
    )
    workspace.add_transcripts(
        *(transcript(("refund", {}), case=n, version=v) for v in ("v1", "v2") for n in range(30))
    )

    def verdicts():
        return [gate(workspace, "v2", stage=stage).verdict for stage in ("shadow", None, "canary")]

    assert verdicts() == ["promote", "promote", "hold"]
    serve(workspace, ["v1", "v1", "v2"] * 3)
    assert verdicts() == ["promote", "hold", "hold"]


def test_a_canary_that_has_taken_over_is_not_compared_with_itself(workspace):
    serve(workspace, ["v1"] * 15)
    add_shadows(workspace, workspace.dicts("SELECT trace_id FROM runs"), {"v2": 0}, "first")
    serve(workspace, ["v2"] * 40)
    before = gate(workspace, "v2", stage="shadow").subject

    assert workspace.value("SELECT reference FROM stored.agents") == "v2"
    assert (before.reference, before.definition) == ("v1", "first")


def test_an_edited_candidate_is_judged_on_its_shadows_again(workspace):
    def shadow(definition):
        newest = "SELECT trace_id FROM runs WHERE version = 'v1' ORDER BY started_at DESC LIMIT 2"
        add_shadows(workspace, workspace.dicts(newest), {"v2": 0}, definition)

    serve(workspace, ["v1"] * 15)
    shadow("first")
    serve(workspace, ["v1", "v2"] * 12 + ["v1"] * 3, failing=["v2"])
    rollout = read_rollout(
        workspace.warehouse, GateTarget(agent="support", candidate="v2"), PairFilter(), 1
    )
    shadow("second")

    assert (rollout.ruling.verdict, rollout.before_canary.verdict) == ("reject", "hold")
    assert gate(workspace, "v2").subject.definition == "second"


@pytest.mark.parametrize("kind", [{"model": "m"}, {"url": "http://localhost:1"}])
def test_ships_as_does_not_restart_the_shadow(kind):
    assert Candidate(**kind, ships_as="v2").definition == Candidate(**kind).definition
