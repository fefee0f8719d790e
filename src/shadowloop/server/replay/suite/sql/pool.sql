-- The cases to choose among: a few with each trait, however rare, and then others by lot.
WITH open AS (
    SELECT * FROM cases WHERE NOT is_drawn AND (is_new OR NOT $only_new)
),
examples AS (
    SELECT case_id
    FROM (SELECT case_id, lot, unnest(traits) AS trait FROM open)
    QUALIFY row_number() OVER (PARTITION BY trait ORDER BY lot) <= 3
)
SELECT case_id, lot, traits
FROM open
ORDER BY case_id IN (SELECT case_id FROM examples) DESC, lot
LIMIT $most
