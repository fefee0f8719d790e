-- The runs of the suite's cases, and of those that have come since it was drawn.
WITH sampled_cases AS (
    SELECT case_id, is_drawn
    FROM cases
    WHERE is_drawn OR is_new
    QUALIFY row_number() OVER (PARTITION BY is_drawn ORDER BY random_key) <= $max_cases
)
SELECT is_drawn, unnest(run_ids) AS run_id FROM trials JOIN sampled_cases USING (case_id) WHERE is_wanted
