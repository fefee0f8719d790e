-- How much of the reference each shadow's rate rests on. Steps that were left out on purpose, by
-- a sample or a filter, are among the reference's but were not chosen.
WITH recorded AS (
    SELECT agent, version AS reference, sum(steps)::BIGINT AS reference_steps
    FROM scope
    WHERE NOT is_mirror
    GROUP BY ALL
),
mirrored AS (
    SELECT
        shadow_steps.agent, scope.version AS reference, candidate, shadow_steps.mode,
        count(*) FILTER (result IN ('answered', 'failed')) AS judged_steps,
        count(*) FILTER (result <> 'left_out') AS chosen_steps
    FROM (FROM shadow_steps SEMI JOIN newest USING (agent, candidate, mode, definition)) AS shadow_steps
    JOIN scope USING (run_id)
    GROUP BY ALL
)
SELECT *, mode AS unit, judged_steps / nullif(chosen_steps, 0) AS coverage
FROM mirrored
JOIN recorded USING (agent, reference)
