-- A row for each chosen conversation. Its cost is unknown if that of any run with steps is.
WITH by_run AS (
    SELECT
        place,
        sum(steps) AS steps,
        exact_avg(duration_s) AS run_s,
        if(bool_or(cost_usd IS NULL AND steps > 0), NULL, exact_sum(cost_usd)) AS cost_usd,
        avg(input_length) AS input_length
    FROM chosen
    GROUP BY place
),
by_step AS (
    SELECT place, max(context_tokens) AS context, exact_avg(model_s) AS model_s
    FROM chosen_steps
    GROUP BY place
)
SELECT COLUMNS(* EXCLUDE (place))::DOUBLE
FROM by_run
LEFT JOIN by_step USING (place)
ORDER BY place
