-- When each conversation began, in the gate's order. An import's own time says nothing.
SELECT
    began_s,
    (
        SELECT bool_and(started_at IS NOT NULL)
        FROM runs
        SEMI JOIN candidate_runs ON runs.run_id = candidate_runs.dated_run_id
    ) AS has_times
FROM units
ORDER BY began_s, unit
