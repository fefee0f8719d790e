-- How many cases have each number of labelled trials and of passes, for versions that repeat a case.
WITH members AS (
    SELECT
        cohort, digest(case_id) AS case_digest, chat, complete, success,
        -- A conversation's trial number may be on only one of its runs.
        coalesce(trial, min(trial) OVER whole_chat) AS number,
        row_number() OVER whole_chat AS place
    FROM scope
    WHERE NOT is_mirror
    WINDOW whole_chat AS (
        PARTITION BY digest((agent, version, case_id, chat)) ORDER BY seen_at, run_id
        ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING
    )
),
-- A trial's outcome is the last that any of its runs was given.
trials AS (
    SELECT cohort, case_digest, arg_max(success, place) AS passed
    FROM members
    GROUP BY cohort, case_digest, chat, number
    HAVING bool_and(complete) AND count(success) > 0
),
cases AS (
    SELECT cohort, count(*) FILTER (passed) AS passed, count(*) AS trials
    FROM trials
    GROUP BY cohort, case_digest
)
SELECT agent, version, source, passed, trials, count(*) AS cases
FROM cases
JOIN cohorts USING (cohort)
GROUP BY agent, version, source, passed, trials
QUALIFY max(trials) OVER (PARTITION BY agent, version, source) > 1
ORDER BY agent, source, version, trials, passed
