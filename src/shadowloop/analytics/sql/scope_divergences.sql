-- The pairs that diverged, with the reason where the candidate gave no answer.
CREATE TEMP TABLE divergences AS
WITH failed_steps AS (
    SELECT run_id, candidate, definition, step, reason FROM shadow_steps WHERE result = 'failed'
),
failed_shadows AS (
    SELECT run_id, candidate, definition, arg_min(reason, step) AS reason
    FROM failed_steps
    GROUP BY ALL
),
failed_runs AS (
    SELECT run_id, arg_max(error, step) AS reason FROM steps WHERE error IS NOT NULL GROUP BY run_id
)
SELECT
    row_number() OVER () AS pair_id,
    pairs.*,
    CASE WHEN kind = 'failed' THEN coalesce(at_step.reason, in_shadow.reason, in_run.reason) END
        AS error
FROM pairs
LEFT JOIN failed_steps AS at_step ON at_step.run_id = mirrored_run_id
    AND at_step.candidate = pairs.candidate
    AND at_step.definition = pairs.definition
    AND at_step.step = pairs.step
LEFT JOIN failed_shadows AS in_shadow ON in_shadow.run_id = mirrored_run_id
    AND in_shadow.candidate = pairs.candidate
    AND in_shadow.definition = pairs.definition
LEFT JOIN failed_runs AS in_run ON in_run.run_id = candidate_run_id
WHERE diverged
