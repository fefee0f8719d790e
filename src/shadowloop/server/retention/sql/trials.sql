-- A replay's trial is a trace of its own, under the id of its run.
SELECT run_id AS trace_id FROM stored.replay_trials
