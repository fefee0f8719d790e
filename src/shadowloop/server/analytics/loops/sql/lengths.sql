SELECT
    agent, place, steps,
    count(*) FILTER (success) AS succeeded,
    count(*) FILTER (NOT success AND NOT crashed) AS failed,
    count(*) FILTER (crashed) AS crashed
FROM loop_slices
WHERE success IS NOT NULL AND steps > 0
GROUP BY agent, place, steps
ORDER BY agent, place, steps
