-- Returns the size of the context at each step, by version. Steps are counted through the whole
-- conversation, since that is what a context grows over. Shadow steps are left out, because they
-- start from the context of what they mirror.
WITH contexts AS (
    SELECT
        run_id, cohort,
        sum(steps) OVER (
            PARTITION BY digest(context_key) ORDER BY started_at, run_id
            ROWS UNBOUNDED PRECEDING
        )::BIGINT - steps AS earlier_steps
    FROM scope
    JOIN stored.trial_runs USING (run_id)
),
sizes AS (
    SELECT
        cohort,
        earlier_steps + step AS step,
        count(*) AS steps,
        quantile_disc(context_tokens, [0.5, 0.95, 1.0]) AS quantiles,
        bool_or(tokens_estimated) AS estimated
    FROM steps
    JOIN contexts USING (run_id)
    WHERE context_tokens IS NOT NULL
    GROUP BY ALL
)
SELECT
    agent, version, source, step, steps,
    quantiles[1] AS p50_tokens, quantiles[2] AS p95_tokens, quantiles[3] AS max_tokens, estimated
FROM sizes
JOIN cohorts USING (cohort)
ORDER BY agent, source, version, step
