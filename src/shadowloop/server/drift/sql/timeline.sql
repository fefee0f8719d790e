-- Returns the settled conversations of `members`, in the order in which they settled. Those that
-- have no times keep the order of their import.
SELECT
    conversation_hash,
    max(settles_s) AS at_s,
    coalesce(bool_and(version = $baseline_version), false) AS is_baseline_version,
    coalesce(bool_and(version = $version), false) AS is_version,
    max(version) = arg_max(max(version), (at_s, max(import_order), conversation_hash)) OVER () AS is_newest_version
FROM members
GROUP BY conversation_hash
HAVING at_s <= $now_s
ORDER BY at_s, max(import_order), conversation_hash
