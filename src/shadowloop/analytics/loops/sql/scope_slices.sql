-- Each task twice: in place 0, which is its whole agent, and in its slice. Slices are placed by
-- size, and those past the limit share the last place.
CREATE TEMP TABLE loop_slices AS
WITH ranked AS (
    SELECT agent, name, row_number() OVER (PARTITION BY agent ORDER BY count(*) DESC, name) AS rank
    FROM loop_tasks
    GROUP BY agent, name
)
SELECT 0 AS place, * FROM loop_tasks
UNION ALL
SELECT least(rank, $most_slices + 1), loop_tasks.*
FROM loop_tasks
JOIN ranked ON ranked.agent = loop_tasks.agent AND ranked.name IS NOT DISTINCT FROM loop_tasks.name
