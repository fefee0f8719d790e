-- Returns the reference's finished runs that have steps with no outcome for this candidate's
-- definition. A run and its outcomes are always written under one revision. An outcome is not
-- settled if $unsettled holds its result, or the start of its reason.
WITH settled AS (
    SELECT run_id, count(*) AS tried,
        count(*) FILTER (
            len([1 FOR sign IN $unsettled::VARCHAR[] IF result = sign OR starts_with(reason, sign)]) = 0
        ) AS steps
    FROM stored.shadow_steps
    WHERE revision > $after_revision
      AND agent = $agent AND candidate = $candidate AND definition = $definition
    GROUP BY run_id
)
SELECT
    runs.revision, run_id, trace_id, conversation_key, labels,
    runs.steps - coalesce(settled.steps, 0) AS steps,
    runs.steps = coalesce(settled.tried, 0) AS all_tried,
    epoch_us(active_at) AS ended_us
FROM stored.runs AS runs
JOIN stored.agents AS agents USING (agent)
LEFT JOIN settled USING (run_id)
WHERE runs.revision > $after_revision
  AND agent = $agent
  AND version IS NOT DISTINCT FROM reference
  -- A control is named after a version, and takes nothing once another is the reference.
  AND (NOT $is_control OR coalesce(reference, 'unversioned') = $candidate)
  AND source IN ('live', 'human')
  AND complete
  AND runs.steps > coalesce(settled.steps, 0)
  AND ($ended_after_us IS NULL OR epoch_us(active_at) >= $ended_after_us)
ORDER BY coalesce(started_at, received_at), run_id
