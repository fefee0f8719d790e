-- Returns each reference, definition and control that a candidate was compared under, the newest
-- first.
SELECT coalesce(reference, 'unversioned') AS reference, mode, definition, control_definition
FROM stored.pair_summaries
WHERE agent = $agent AND coalesce(candidate, 'unversioned') = $candidate
GROUP BY ALL
ORDER BY max(first_shadow_ns) DESC NULLS LAST, definition, control_definition, reference
