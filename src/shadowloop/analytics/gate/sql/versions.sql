-- A candidate whose steps were all skipped has no runs.
SELECT coalesce(version, 'unversioned') AS version
FROM runs
WHERE agent = $agent AND source <> 'replay'
UNION
SELECT candidate FROM shadow_steps WHERE agent = $agent
