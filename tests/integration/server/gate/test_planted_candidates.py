"""Candidates whose right verdicts are known, tried under the gate's default settings."""

from dataclasses import replace

import pytest

from shadowloop.server.gate.query import read_gate
from shadowloop.server.ingest.importer import import_files
from shadowloop.server.web import review_routes, rollout_routes
from tests.support.rollouts import assistant
from tests.support.rollouts.rollout import ReviewBatch, roll_out
from tests.support.rollouts.scenarios import NOT_PROMOTE, OVERPAYS, TESTED, as_trials


@pytest.mark.parametrize("scenario", TESTED, ids=lambda scenario: scenario.name)
def test_a_planted_candidate_gets_its_right_verdict_and_never_another(scenario, workspace, request):
    if scenario.mode == "run":
        request.getfixturevalue("confinement")
    if scenario.right_verdicts == NOT_PROMOTE and scenario.names:
        # A summary that names the fault shows that it blocks promotion. The benchmark goes on.
        scenario = replace(scenario, sizes=scenario.sizes[:1])

    outcome = roll_out(scenario, workspace)

    assert outcome.fault is None, outcome.result.summary


def test_operators_are_not_listed_as_a_candidate(workspace):
    roll_out(as_trials(OVERPAYS), workspace)
    decisions = workspace.folder / "decisions.csv"
    decisions.write_text(
        "agent,case,tool\n" + "".join(f"support,{n},escalate\n" for n in range(20))
    )
    import_files(workspace.store, [decisions], config=workspace.warehouse.config)

    listed = rollout_routes.rollouts(workspace.warehouse)

    assert workspace.value("SELECT count(*) FROM runs WHERE source = 'human'") == 20
    assert [(gate_result.candidate, gate_result.verdict) for gate_result in listed] == [
        ("mini", "reject")
    ]


def test_reviews_do_not_excuse_cases_in_which_only_the_reference_succeeded(workspace):
    roll_out(as_trials(OVERPAYS, outcomes=(lambda step: True, lambda step: False)), workspace)
    pairs = workspace.rows(
        "SELECT reference_run_id, candidate_run_id FROM comparisons WHERE candidate = 'mini'"
    )

    batch = ReviewBatch()
    for reference, candidate in pairs:
        review = review_routes.OpenReview(
            reference=reference, candidate=candidate, verdict="candidate"
        )
        review_routes.review_openly(workspace.warehouse, batch, review)
    workspace.commit(batch.facts)

    assert workspace.value("SELECT count(*) FROM reviews") == 20
    result = read_gate(workspace.warehouse, "support", "mini")
    assert result.summary == "Keep v1. mini succeeded in 0 of 20 cases; v1 succeeded in 20."


def test_a_model_that_solves_more_tasks_is_never_rejected_and_in_the_end_promoted(data, workspace):
    reference, candidate = "gpt-4o-2024-05-13", "claude-3-7-sonnet-20250219"
    runs = [run for run in assistant.read_runs(data) if run["version"] in (reference, candidate)]
    assistant.set_reference(workspace, data, reference)
    # It breaks a few more assertions, and only this many cases show that to be within the limit.
    workspace.add_transcripts(*assistant.repeated(runs, 20))

    readings = assistant.readings_of(workspace, candidate)

    success = readings[-1].success
    assert (success.candidate, success.reference) == pytest.approx((86 / 97, 67 / 97))
    assert "reject" not in {reading.verdict for reading in readings}
    assert readings[-1].verdict == "promote", readings[-1].summary
