-- Returns the names that an agent's versions and candidates have, with each of a candidate's
-- definitions. A version has none. The definition that was begun last comes first.
SELECT candidate AS name, definition, max(first_shadow_ns) AS begun_ns
FROM stored.pair_summaries
WHERE agent = $agent AND definition IS NOT NULL
GROUP BY ALL
UNION ALL
SELECT DISTINCT version, NULL, NULL
FROM stored.conversations
WHERE agent = $agent AND source IN ('live', 'human')
ORDER BY begun_ns DESC NULLS FIRST, definition
