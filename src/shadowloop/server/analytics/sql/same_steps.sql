-- Returns each side's latency, tokens and cost on only the steps that both answered, since a sample
-- may differ from the whole.
WITH answered AS MATERIALIZED (
    SELECT
        agent, reference, candidate, reference_run_id, candidate_run_id,
        list(step::INTEGER) AS numbers
    FROM pairs
    WHERE mode = 'step' AND kind <> 'failed'
    GROUP BY ALL
),
sides AS (
    SELECT agent, reference, candidate, side, run_id, numbers
    FROM answered
    UNPIVOT (run_id FOR side IN (reference_run_id AS 'reference', candidate_run_id AS 'candidate'))
),
measured AS (
    SELECT
        agent, reference, candidate, side,
        count(*) AS steps,
        quantile_cont(model_s, [0.5, 0.95, 0.99]) AS quantiles,
        avg(context_tokens) FILTER (NOT tokens_estimated) AS input_tokens_per_step,
        avg(output_tokens) AS output_tokens_per_step,
        exact_avg(cost_usd) AS cost_per_step_usd
    FROM steps
    JOIN sides USING (run_id)
    WHERE list_contains(numbers, step::INTEGER)
    GROUP BY ALL
)
SELECT
    agent, reference, candidate, 'step' AS mode, 'step' AS unit, side, steps,
    quantiles[1] AS model_p50_s, quantiles[2] AS model_p95_s, quantiles[3] AS model_p99_s,
    input_tokens_per_step, output_tokens_per_step, cost_per_step_usd
FROM measured
ORDER BY agent, side DESC, reference, candidate
