-- The agent's recorded runs, each with its trial, without the runs that the agent itself called.
CREATE OR REPLACE TEMP TABLE member_runs AS
WITH agent_runs AS (
    SELECT * FROM stored.runs WHERE agent = $agent AND source IN ('live', 'human')
)
SELECT agent_runs.*, trial_id, position
FROM agent_runs
JOIN stored.trial_runs USING (run_id)
WHERE parent_run_id IS NULL OR parent_run_id NOT IN (SELECT run_id FROM agent_runs)
