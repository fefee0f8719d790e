-- The steps, tokens, cost and findings of finished live runs.
WITH flags AS (
    SELECT
        run_id,
        bool_or(NOT (is_assertion OR is_warning OR is_side_effect)) AS has_trip,
        bool_or(is_assertion) AS has_failure
    FROM scoped_findings
    GROUP BY run_id
)
SELECT
    agent, version,
    sum(steps) AS steps,
    sum(input_tokens) AS input_tokens,
    sum(output_tokens) AS output_tokens,
    exact_sum(cost_usd) AS cost_usd,
    count(*) FILTER (cost_usd IS NULL) AS unpriced_runs,
    count(*) FILTER (has_trip) AS runs_with_trips,
    count(*) FILTER (has_failure) AS runs_with_assertion_failures
FROM scope
LEFT JOIN flags USING (run_id)
WHERE source = 'live' AND complete
GROUP BY ALL
