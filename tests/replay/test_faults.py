from tests.support.suites import as_recorded, model_candidate, play, refund_case


def test_without_configuration_the_rates_rise(workspace, models):
    case = refund_case()
    workspace.configure(model_candidate(models))
    models.answer = as_recorded(case)

    play(workspace, case, conditions=["faults"], stress_trials=3)

    levels = workspace.rows("SELECT DISTINCT condition, level FROM replay_trials ORDER BY level")
    assert levels == [("faults 10%", 0.1), ("faults 25%", 0.25), ("faults 50%", 0.5)]
    met = workspace.value("SELECT count(fault) FROM tool_calls")
    assert workspace.value("SELECT sum(faults)::INT FROM replay_trials") == met > 0
