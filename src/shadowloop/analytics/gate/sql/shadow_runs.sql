-- The candidate's shadow runs.
CREATE TEMP TABLE candidate_runs AS
SELECT run_id, mirrored_run_id, mode, status
FROM runs
SEMI JOIN (FROM recorded WHERE is_taken) AS taken ON taken.run_id = runs.mirrored_run_id
WHERE agent = $agent AND version = $candidate AND definition = $definition
