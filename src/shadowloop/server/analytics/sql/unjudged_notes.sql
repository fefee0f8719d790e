-- Returns how many of each agent's runs should have a judge's verdict and have none, with the
-- commonest reason.
WITH reasons AS (
    SELECT agent, reason, count(*) AS runs
    FROM scope
    JOIN judged_runs USING (run_id)
    WHERE result NOT IN ('passed', 'broken')
    GROUP BY ALL
)
SELECT
    agent,
    sum(runs)::BIGINT AS runs,
    any_value(reason ORDER BY reasons.runs DESC, reason) AS reason
FROM reasons
GROUP BY agent
ORDER BY agent
