-- `members`: the agent's recorded runs, each with its trial, less those that it called itself.
CREATE OR REPLACE TEMP TABLE members AS
WITH own AS (
    SELECT * FROM stored.runs WHERE agent = $agent AND source IN ('live', 'human')
)
SELECT own.*, trial_id, position
FROM own
JOIN stored.trial_runs USING (run_id)
WHERE parent_run_id IS NULL OR parent_run_id NOT IN (SELECT run_id FROM own)
