-- Returns how many tasks of each length succeeded, failed or crashed, in each slice.
SELECT
    agent, slice_rank, steps,
    count(*) FILTER (success) AS succeeded,
    count(*) FILTER (NOT success AND NOT crashed) AS failed,
    count(*) FILTER (crashed) AS crashed
FROM loop_slices
WHERE success IS NOT NULL AND steps > 0
GROUP BY agent, slice_rank, steps
ORDER BY agent, slice_rank, steps
