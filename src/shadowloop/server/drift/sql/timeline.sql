-- From `members`, the settled conversations in order. Those that have no times keep the order of
-- their import.
SELECT
    unit,
    max(settles_s) AS at_s,
    coalesce(bool_and(version = $baseline_version), false) AS is_baseline_version,
    coalesce(bool_and(version = $version), false) AS is_version,
    max(version) = arg_max(max(version), (at_s, max(line), unit)) OVER () AS is_newest_version
FROM members
GROUP BY unit
HAVING at_s <= $now_s
ORDER BY at_s, max(line), unit
