-- Returns each shadow's coverage: how many of the reference's steps were chosen and judged. Steps
-- that a sample or a filter left out are among the reference's, but were not chosen.
WITH recorded AS (
    SELECT agent, version AS reference, sum(steps)::BIGINT AS reference_steps
    FROM scope
    WHERE NOT is_mirror
    GROUP BY ALL
),
by_run AS (
    SELECT
        agent, candidate, mode, run_id,
        count(*) FILTER (result IN ('answered', 'failed')) AS judged_steps,
        count(*) FILTER (result <> 'left_out') AS chosen_steps
    FROM shadow_steps
    SEMI JOIN newest USING (agent, candidate, mode, definition)
    GROUP BY ALL
),
mirrored AS (
    SELECT
        by_run.agent, scope.version AS reference, candidate, by_run.mode,
        sum(judged_steps)::BIGINT AS judged_steps,
        sum(chosen_steps)::BIGINT AS chosen_steps
    FROM by_run
    JOIN scope USING (run_id)
    GROUP BY ALL
)
SELECT *, mode AS unit, judged_steps / nullif(chosen_steps, 0) AS coverage
FROM mirrored
JOIN recorded USING (agent, reference)
