-- Returns the totals of each slice: its tasks, its costs and its time span.
WITH failure_costs AS (
    SELECT unnest($agents::TEXT[]) AS agent, unnest($failure_costs::DOUBLE[]) AS failure_cost_usd
),
charged AS (
    SELECT
        *,
        CASE
            WHEN failed AND last_started_at IS NOT NULL
            THEN coalesce(cost_usd, 0) + coalesce(failure_cost_usd, 0)
            ELSE 0
        END AS timed_usd
    FROM loop_slices
    LEFT JOIN failure_costs USING (agent)
)
SELECT
    agent, slice_rank,
    min(name) AS name,
    count(DISTINCT name) + (count(name) < count(*))::INTEGER AS names,
    count(*) AS tasks,
    sum(runs)::BIGINT AS runs,
    count(label) AS labelled,
    count(success) AS judged,
    count(cost_usd) AS priced,
    exact_sum(cost_usd) AS cost_usd,
    exact_sum(if(success IS NULL, NULL, cost_usd)) / nullif(count(cost_usd) FILTER (success), 0)
        AS cost_per_success_usd,
    count(*) FILTER (failed) AS failures,
    count(cost_usd) FILTER (failed) AS priced_failures,
    exact_sum(if(failed, cost_usd, NULL)) AS failure_spend_usd,
    epoch(max(last_started_at)) - epoch(min(last_started_at)) AS span_s,
    count(last_started_at) AS timed,
    exact_sum(timed_usd) AS timed_usd,
    -- Costs are scaled up before squaring, or `exact_sum` would round tiny ones to zero.
    exact_sum((1000 * timed_usd) ** 2) / 1e6 AS timed_squares,
    count(*) FILTER (share_estimated) AS estimated_shares
FROM charged
GROUP BY agent, slice_rank
ORDER BY agent, slice_rank
