-- Returns how many of an agent's judged runs had each result, with its commonest reason.
WITH reasons AS (
    SELECT result, reason, count(*) AS runs
    FROM stored.judged_runs
    JOIN stored.runs USING (run_id)
    WHERE agent = $agent AND result IS NOT NULL
    GROUP BY ALL
)
SELECT
    result,
    sum(runs)::BIGINT AS runs,
    any_value(reason ORDER BY reasons.runs DESC, reason) AS reason
FROM reasons
GROUP BY result
ORDER BY 2 DESC, result
