-- Returns when a candidate's present definition was first shadowed, if it had another before.
WITH definitions AS (
    SELECT min(first_shadow_ns) / 1e9 AS first_s
    FROM stored.pair_summaries
    WHERE agent = $agent AND candidate = $candidate AND definition IS NOT NULL
    GROUP BY definition
)
SELECT CASE WHEN count(first_s) > 1 THEN max(first_s) END AS edited_s FROM definitions
