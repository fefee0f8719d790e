-- The cases to choose among: a few with each trait, however rare, and then others at random.
WITH available AS (
    SELECT * FROM cases WHERE NOT is_drawn AND (is_new OR NOT $only_new)
),
examples AS (
    SELECT case_id
    FROM (SELECT case_id, random_key, unnest(traits) AS trait FROM available)
    QUALIFY row_number() OVER (PARTITION BY trait ORDER BY random_key) <= 3
)
SELECT case_id, random_key, traits
FROM available
ORDER BY case_id IN (SELECT case_id FROM examples) DESC, random_key
LIMIT $max_cases
