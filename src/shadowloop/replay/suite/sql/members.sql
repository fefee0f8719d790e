-- `members`: the agent's recorded runs, each with its trial.
CREATE OR REPLACE TEMP TABLE members AS
WITH own AS (
    SELECT * FROM stored.runs WHERE agent = $agent AND source IN ('live', 'human')
)
SELECT
    *,
    first_value(run_id) OVER (
        PARTITION BY case_id, source, coalesce(conversation_id, run_id), trial
        ORDER BY started_at, run_id
    ) AS trial_id
FROM own
WHERE parent_run_id IS NULL OR parent_run_id NOT IN (SELECT run_id FROM own)
