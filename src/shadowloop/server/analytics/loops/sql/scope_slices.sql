-- Each task twice: in place 0, which is its whole agent, and in its slice.
CREATE TEMP VIEW loop_slices AS
SELECT 0 AS place, * FROM loop_tasks
UNION ALL
SELECT place, loop_tasks.*
FROM loop_tasks
JOIN loop_places AS own ON own.agent = loop_tasks.agent AND own.name IS NOT DISTINCT FROM loop_tasks.name
