-- What has come of judging an agent's runs, with the commonest reason for each result.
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
