WITH charged AS (
    SELECT *, coalesce(cost_usd, 0) + coalesce(failure_cost_usd, 0) AS charge_usd
    FROM loop_slices
    LEFT JOIN (
        SELECT unnest($agents::TEXT[]) AS agent, unnest($failure_costs::DOUBLE[]) AS failure_cost_usd
    ) USING (agent)
)
SELECT
    agent, place,
    min(name) AS name,
    count(DISTINCT name) + (count(name) < count(*))::INTEGER AS names,
    count(*) AS tasks,
    sum(runs)::BIGINT AS runs,
    count(label) AS labelled,
    count(success) AS judged,
    count(cost_usd) AS priced,
    sum(cost_usd) AS cost_usd,
    sum(cost_usd) FILTER (success IS NOT NULL) / nullif(count(cost_usd) FILTER (success), 0)
        AS cost_per_success_usd,
    count(*) FILTER (failed) AS failures,
    count(cost_usd) FILTER (failed) AS priced_failures,
    sum(cost_usd) FILTER (failed) AS failure_spend_usd,
    epoch(max(last_started_at)) - epoch(min(last_started_at)) AS span_s,
    count(last_started_at) AS timed,
    coalesce(sum(charge_usd) FILTER (failed AND last_started_at IS NOT NULL), 0) AS timed_usd,
    coalesce(sum(charge_usd ** 2) FILTER (failed AND last_started_at IS NOT NULL), 0)
        AS timed_squares,
    count(*) FILTER (share_estimated) AS estimated_shares
FROM charged
GROUP BY agent, place
ORDER BY agent, place
