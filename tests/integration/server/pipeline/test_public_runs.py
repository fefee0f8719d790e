import json

import pytest

from shadowloop.server.ingest.importer import import_files
from tests.support.workspace import Workspace


@pytest.fixture(scope="module")
def expected(data):
    return json.loads((data / "expected.json").read_text())


@pytest.fixture(scope="module")
def imported(data, expected, tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("public"))
    workspace.configure((data / "shadowloop.toml").read_text())
    import_files(workspace.store, [data / name for name in expected["files"]])
    return workspace


def test_each_file_gives_its_figures(imported, expected):
    found = imported.dicts("""
        SELECT agent, version, count(*) AS runs, sum(success::INT) AS successes, sum(steps) AS steps,
            sum(tool_calls) AS tool_calls,
            sum((SELECT count(*) FROM tool_calls c WHERE c.run_id = runs.run_id AND failed)) AS failed_tool_calls,
            sum(input_tokens) AS input_tokens, sum(output_tokens) AS output_tokens,
            max(peak_context_tokens) AS peak_context_tokens
        FROM runs GROUP BY ALL ORDER BY min(received_at)""")

    assert len(found) == len(expected["files"])
    for figures in expected["files"].values():
        assert {name: value for name, value in figures.items() if name != "runaways"} in found


def test_comparisons_give_their_figures(imported, expected):
    # The expected counts are for exact matching. One pair reads otherwise: it returns the same
    # two items, listed in another order, which is no firm difference.
    reordered = (
        "SELECT kind FROM comparisons WHERE case_id = 'retail-47' AND candidate = 'gpt-4o-mini'"
    )
    assert imported.value(reordered) == "same"
    moved = {"retail": {"arguments": -1, "same": 1}}
    for pair in expected["comparisons"]:
        kinds = imported.rows(
            "SELECT kind, count(*) FROM comparisons WHERE (agent, reference, candidate) = "
            "('{agent}', '{reference}', '{candidate}') GROUP BY 1".format(**pair)
        )
        changes = moved.get(pair["agent"], {})
        assert dict(kinds) == {kind: n + changes.get(kind, 0) for kind, n in pair["kinds"].items()}


def test_the_report_gives_the_airline_noise_floor(imported):
    [control] = imported.report(agent="airline")["agents"][0]["divergence"]
    assert (control["is_control"], control["diverged"], control["pairs"], control["cases"]) == (
        True,
        92,
        150,
        50,
    )


def test_the_airline_trials_give_the_published_pass_k(imported, expected):
    curve = imported.report(agent="airline")["agents"][0]["pass_k"]

    assert [round(row["pass_k"], 3) for row in curve] == expected["airline_pass_hat_k"]
    assert [(row["k"], row["cases"]) for row in curve] == [(1, 50), (2, 50), (3, 50), (4, 50)]
    # At k = 4 it is 10 cases of 50, whose exact binomial interval this is.
    assert (curve[3]["low"], curve[3]["high"]) == pytest.approx((0.1003, 0.3372), abs=0.005)


def test_every_runaway_is_marked_and_hardly_a_successful_run(imported, expected):
    marked = imported.rows(
        "SELECT version, case_id, trial, success FROM runs SEMI JOIN (FROM findings WHERE NOT is_assertion) USING (run_id)"
    )
    runaways = {
        (figures["version"], run["case"], run["trial"])
        for figures in expected["files"].values()
        for run in figures.get("runaways", ())
    }

    assert runaways and runaways <= {run[:3] for run in marked}
    assert sum(run[3] is True for run in marked) <= 0.01 * imported.value(
        "SELECT sum(success::INT) FROM runs"
    )
