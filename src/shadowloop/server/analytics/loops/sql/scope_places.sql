-- Slices are placed by size, and those past the limit share the last place.
CREATE TEMP TABLE loop_places AS
SELECT
    agent, name,
    least(row_number() OVER (PARTITION BY agent ORDER BY count(*) DESC, name), $most_slices + 1)
        AS place
FROM loop_tasks
GROUP BY agent, name
