-- Creates `failures`: why a candidate gave no answer, for each of its runs or steps that has none.
CREATE TEMP TABLE failures AS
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
SELECT DISTINCT
    candidate_run_id AS run_id, pairs.step,
    coalesce(at_step.reason, in_shadow.reason, in_run.reason) AS reason
FROM stored.comparisons AS pairs
LEFT JOIN failed_steps AS at_step ON at_step.run_id = mirrored_run_id
    AND at_step.candidate = pairs.candidate
    AND at_step.definition = pairs.definition
    AND at_step.step = pairs.step
LEFT JOIN failed_shadows AS in_shadow ON in_shadow.run_id = mirrored_run_id
    AND in_shadow.candidate = pairs.candidate
    AND in_shadow.definition = pairs.definition
LEFT JOIN failed_runs AS in_run ON in_run.run_id = candidate_run_id
WHERE kind = 'failed';

-- Creates `divergences`: the pairs that diverged. Pairs share a `pattern` if all their columns from
-- `kind` on are equal, which means that the same tools differ in the same way.
CREATE TEMP TABLE divergences AS
WITH described AS (
    SELECT
        agent, reference, candidate, mode, unit, case_id, reference_run_id, candidate_run_id,
        pairs.step, parts_at_step, differing_writes,
        digest(differing_tools) AS tools_digest,
        kind,
        if(kind = 'failed', '[]', changes) AS changes,
        if(kind = 'failed', NULL, timing) AS timing,
        CASE
            WHEN kind = 'failed' THEN NULL
            WHEN reference_handoff AND NOT candidate_handoff THEN 'handoff'
            WHEN kind = 'action' AND missed = '[]' THEN if(mode = 'step', 'reply', 'no write')
        END AS reference_instead,
        CASE
            WHEN kind = 'failed' THEN NULL
            WHEN candidate_handoff AND NOT reference_handoff THEN 'handoff'
            WHEN kind = 'action' AND extra = '[]' THEN if(mode = 'step', 'reply', 'no write')
        END AS candidate_instead,
        if(kind = 'failed', reason, NULL) AS error
    FROM pairs
    LEFT JOIN failures ON failures.run_id = candidate_run_id
        AND failures.step IS NOT DISTINCT FROM pairs.step
    WHERE diverged
)
SELECT *, digest((kind, changes, timing, reference_instead, candidate_instead, error)) AS pattern
FROM described
