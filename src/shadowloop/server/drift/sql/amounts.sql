-- Returns the numeric metrics of each sampled conversation, in the order of the sample. A
-- conversation's cost is unknown if that of any run with steps is.
WITH by_run AS (
    SELECT
        sample_row,
        sum(steps) AS steps,
        exact_avg(duration_s) AS run_s,
        if(bool_or(cost_usd IS NULL AND steps > 0), NULL, exact_sum(cost_usd)) AS cost_usd,
        avg(input_length) AS input_length,
        avg(reply_length) AS reply_length
    FROM sampled_runs
    GROUP BY sample_row
),
by_step AS (
    SELECT sample_row, max(context_tokens) AS context, exact_avg(model_s) AS model_s
    FROM sampled_steps
    GROUP BY sample_row
)
SELECT COLUMNS(* EXCLUDE (sample_row))::DOUBLE
FROM by_run
LEFT JOIN by_step USING (sample_row)
ORDER BY sample_row
