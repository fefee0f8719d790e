-- Returns the versions of the 20 conversations before a version's first, and of the 20 from it on.
WITH parts AS (
    SELECT version, min(began_s) AS began_s FROM live GROUP BY trial_id, version
),
first AS (SELECT min(began_s) AS began_s FROM parts WHERE version = $version),
earlier AS (
    FROM parts WHERE began_s < (FROM first) ORDER BY began_s DESC, version LIMIT 20
),
later AS (
    FROM parts WHERE began_s >= (FROM first) ORDER BY began_s, version LIMIT 20
)
SELECT version FROM (FROM earlier UNION ALL FROM later) ORDER BY began_s, version
