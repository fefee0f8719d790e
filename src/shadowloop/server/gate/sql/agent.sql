-- Returns an agent's reference and the versions that get its live traffic. An unknown agent has no
-- row.
SELECT
    coalesce(reference, 'unversioned') AS reference,
    [coalesce(version, 'unversioned') FOR version IN live_versions] AS live_versions
FROM stored.agents
WHERE agent = $agent
