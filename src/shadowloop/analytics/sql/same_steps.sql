-- Reference and candidate on the very steps that both answered, since a sample is not the whole.
WITH sides AS (
    SELECT agent, reference, candidate, mode, unit, step, side, run_id
    FROM (FROM pairs WHERE mode = 'step' AND kind <> 'failed')
    UNPIVOT (run_id FOR side IN (reference_run_id AS 'reference', candidate_run_id AS 'candidate'))
)
SELECT
    agent, reference, candidate, mode, unit, side,
    count(*) AS steps,
    quantile_cont(model_s, 0.5) AS model_p50_s,
    quantile_cont(model_s, 0.95) AS model_p95_s,
    quantile_cont(model_s, 0.99) AS model_p99_s,
    avg(context_tokens) FILTER (NOT tokens_estimated) AS input_tokens_per_step,
    avg(output_tokens) AS output_tokens_per_step,
    exact_avg(cost_usd) AS cost_per_step_usd
FROM sides
JOIN steps USING (run_id, step)
GROUP BY ALL
ORDER BY agent, side DESC, reference, candidate
