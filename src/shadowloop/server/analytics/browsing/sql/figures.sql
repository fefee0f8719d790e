-- Returns each agent's figures at three levels: all its live runs, its live runs in each bucket of
-- time, and each of its versions.
SELECT
    agent, source, version, mode, bucket,
    CASE
        WHEN grouping(version) = 0 THEN 'version'
        WHEN grouping(bucket) = 0 THEN 'bucket'
        ELSE 'whole'
    END AS level,
    count(*) AS runs,
    count(success) AS labelled_runs,
    avg(success::INTEGER) AS success_rate,
    count(*) FILTER (status = 'error') AS errors,
    sum(tripped::INTEGER)::BIGINT AS tripped_runs,
    count(*) FILTER (failed_assertion) AS assertion_runs,
    quantile_disc(duration_s, 0.95) AS p95_s,
    count(cost_usd) AS priced_runs,
    exact_sum(cost_usd) AS cost_usd
FROM period_runs
GROUP BY GROUPING SETS ((agent, source), (agent, source, bucket), (agent, source, version, mode))
HAVING source = 'live' OR grouping(version) = 0
ORDER BY source <> 'live', runs DESC, version, source, mode
