-- Returns the summary of one run.
FROM listed_runs WHERE run_id = $run_id
