-- Creates `slice_ranks`, which numbers an agent's slices from 1 by size. Those past the limit share
-- the last rank.
CREATE TEMP TABLE slice_ranks AS
SELECT
    agent, name,
    least(row_number() OVER (PARTITION BY agent ORDER BY count(*) DESC, name), $max_slices + 1)
        AS slice_rank
FROM loop_tasks
GROUP BY agent, name
