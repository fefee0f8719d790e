-- The candidate's shadow runs, with the id that names each in a pair and the one that dates it.
CREATE TEMP TABLE candidate_runs AS
SELECT run_id, run_id AS paired_run_id, mirrored_run_id AS dated_run_id,
    mirrored_run_id, mode, status
FROM runs
SEMI JOIN (FROM recorded WHERE is_taken) AS taken ON taken.run_id = runs.mirrored_run_id
WHERE agent = $agent AND version = $candidate AND definition = $definition
