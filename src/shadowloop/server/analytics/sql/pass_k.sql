-- Returns how many cases have each number of labelled trials and of passes, for the versions that
-- repeat a case.
WITH cases AS (
    SELECT cohort, count(*) FILTER (trials.success) AS passed, count(*) AS trials
    FROM stored.conversations AS trials
    JOIN scope ON scope.run_id = trial_id
    WHERE trials.complete AND trials.success IS NOT NULL
    GROUP BY cohort, digest(trials.case_id)
)
SELECT agent, version, source, passed, trials, count(*) AS cases
FROM cases
JOIN cohorts USING (cohort)
GROUP BY agent, version, source, passed, trials
QUALIFY max(trials) OVER (PARTITION BY agent, version, source) > 1
ORDER BY agent, source, version, trials, passed
