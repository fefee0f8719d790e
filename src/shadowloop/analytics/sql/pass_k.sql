-- How many cases have each number of labelled trials and of passes, for versions that repeat a case.
WITH members AS (
    SELECT
        scope.agent, scope.version, scope.source, scope.case_id, scope.complete, scope.success,
        coalesce(conversation_id, CASE WHEN parent_run_id IS NOT NULL THEN trace_id END, run_id)
            AS chat,
        -- A conversation's trial number may be on only one of its runs.
        coalesce(
            trial, min(trial) OVER (PARTITION BY scope.agent, scope.version, scope.case_id, chat)
        ) AS number,
        (coalesce(started_at, received_at), run_id) AS place
    FROM scope
    JOIN runs USING (run_id)
    WHERE NOT is_mirror
),
-- A trial's outcome is the last that any of its runs was given.
trials AS (
    SELECT agent, version, source, case_id, arg_max(success, place) AS passed
    FROM members
    GROUP BY agent, version, source, case_id, chat, number
    HAVING bool_and(complete) AND count(success) > 0
),
cases AS (
    SELECT agent, version, source, count(*) FILTER (passed) AS passed, count(*) AS trials
    FROM trials
    GROUP BY agent, version, source, case_id
)
SELECT agent, version, source, passed, trials, count(*) AS cases
FROM cases
GROUP BY agent, version, source, passed, trials
QUALIFY max(trials) OVER (PARTITION BY agent, version, source) > 1
ORDER BY agent, source, version, trials, passed
