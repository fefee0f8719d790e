-- Creates `loop_slices`, which has each task twice: with rank 0, which stands for its whole agent,
-- and with the rank of its slice.
CREATE TEMP VIEW loop_slices AS
SELECT 0 AS slice_rank, * FROM loop_tasks
UNION ALL
SELECT slice_rank, loop_tasks.*
FROM loop_tasks
JOIN slice_ranks ON slice_ranks.agent = loop_tasks.agent
    AND slice_ranks.name IS NOT DISTINCT FROM loop_tasks.name
