"""What users may build on. Adding to these lists is a promise, and taking from them breaks one."""

import re
from pathlib import Path

import pytest

from shadowloop.server.analytics.user_sql import VIEWS, select
from tests.support.pages import served

DOCS = Path(__file__).parents[3] / "docs" / "reference"
ROUTES = {
    "POST /api/v1/feedback": "",
    "GET /api/v1/agents": "agent since",
    "GET /api/v1/alerts": "agent",
    "GET /api/v1/compare": "reference candidate",
    "POST /api/v1/compare/review": "",
    "GET /api/v1/drift": "agent baseline version",
    "GET /api/v1/loops": "agent by since",
    "GET /api/v1/replays": "agent",
    "GET /api/v1/replays/{replay_id}": "replay_id",
    "GET /api/v1/replays/{replay_id}/trials": (
        "replay_id candidate condition kind level split case result criterion faulted outcome "
        "min_turn max_turn page limit"
    ),
    "GET /api/v1/review": "agent candidate reference after ticket",
    "POST /api/v1/review": "",
    "GET /api/v1/rollout": "agent candidate reference page side show pattern first last",
    "GET /api/v1/rollouts": "agent",
    "GET /api/v1/silences": "agent",
    "POST /api/v1/silences": "",
    "DELETE /api/v1/silences/{silence_id}": "silence_id",
    "GET /api/v1/runs": (
        "agent version source mode status success flagged rule tool model case conversation "
        "label since until min_steps max_steps min_duration_s sort page limit"
    ),
    "GET /api/v1/runs/{run_id}": "run_id first count",
}
COLUMNS = {
    "runs": (
        "run_id trace_id parent_run_id agent version source mode case_id trial conversation_id "
        "started_at duration_s complete status success steps tool_calls input_tokens "
        "output_tokens peak_context_tokens cost_usd ended_at received_at labels mirrored_run_id "
        "definition input_length"
    ),
    "steps": (
        "run_id step turn model duration_s context_tokens output_tokens tokens_estimated "
        "finish_reason model_s first_chunk_s cached_tokens reasoning_tokens cost_usd error node "
        "window_tokens"
    ),
    "tool_calls": (
        "run_id step tool arguments result failed effect duration_s position executed "
        "result_tokens answer fault"
    ),
    "comparisons": (
        "agent reference candidate mode case_id reference_run_id candidate_run_id step kind "
        "diverged turn tools differing_tools missed extra differing_writes same_path "
        "reference_handoff candidate_handoff definition reference_writes candidate_writes "
        "missed_writes extra_writes parts_at_step timing reply_differs judge_model judge_reason "
        "unknown_arguments"
    ),
    "findings": "run_id step rule detail is_warning is_assertion evidence judge_model",
    "shadow_steps": "agent candidate definition run_id step result reason reply started_at masked mode left_out",
    "reviews": (
        "agent reference candidate definition mode case_id reference_run_id candidate_run_id "
        "step verdict note is_blind reviewed_at has_lapsed reviewer"
    ),
    "feedback": "agent run_id conversation_id case_id success comment given_at run_ids is_replaced",
    "candidate_history": "agent candidate changed_at event verdict reason definition reference basis",
    "judged_runs": "run_id result reason judge_model is_abridged judged_at",
    "replays": "replay_id agent suite seed started_at",
    "replay_trials": (
        "replay_id run_id agent candidate definition case_id split kind condition level trial "
        "finished passed completed failures faults outcome improvised_reads turns duration_s "
        "cost_usd charged_usd"
    ),
    "replay_turns": "run_id turn steps_before first_step is_probe correct duration_s error faults outcome",
}


def test_the_api_has_these_routes_and_parameters_each_with_its_page(workspace):
    with served(workspace.warehouse) as client:
        paths = client.get("/api/openapi.json").json()["paths"]
        found = {
            f"{method.upper()} {path}": " ".join(
                parameter["name"] for parameter in route.get("parameters", ())
            )
            for path, methods in paths.items()
            for method, route in methods.items()
        }
        assert found == ROUTES

        for route in ROUTES.keys() - {"POST /api/v1/feedback"}:  # which has no page
            if "/silences" in route:  # They are on the page of alerts.
                continue
            method, path = route.replace("/agents", "/").replace("/api/v1", "").split()
            assert "nothing at" not in client.request(method, path).text, route


def test_the_manual_names_every_route():
    manual = (DOCS / "http.md").read_text()
    for route in ROUTES:
        assert f"`{re.sub('{.*}', 'ID', route.split()[1])}`" in manual


def test_the_views_have_these_columns(workspace):
    query = "SELECT view_name FROM duckdb_views() WHERE NOT internal AND schema_name = 'main'"
    named = {name for (name,) in workspace.rows(query) if not name.startswith("all_")}
    assert named == set(VIEWS) == set(COLUMNS)
    for view, columns in COLUMNS.items():
        assert select(workspace.warehouse, f"FROM {view}").column_names == columns.split()


@pytest.mark.parametrize("view", COLUMNS)
def test_the_manual_describes_every_column(view):
    heading = "replays" if view.startswith("replay") else view
    section = (DOCS / "views.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    described = set(re.findall(r"\w+", " ".join(re.findall("`([^`]+)`", section))))
    assert set(COLUMNS[view].split()) - described == set()
