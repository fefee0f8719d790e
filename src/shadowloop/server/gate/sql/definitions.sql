-- What a candidate has been compared as, and beside which controls. The last used comes first.
SELECT coalesce(reference, 'unversioned') AS reference, mode, definition, control_definition
FROM stored.pair_summaries
WHERE agent = $agent AND coalesce(candidate, 'unversioned') = $candidate
GROUP BY ALL
ORDER BY max(first_shadow_ns) DESC NULLS LAST, definition, control_definition, reference
