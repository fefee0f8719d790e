-- Returns each agent's period, with its reference and its retired versions.
SELECT periods.*, reference, coalesce(retired_versions, []) AS retired_versions
FROM periods
LEFT JOIN stored.agents USING (agent)
ORDER BY agent
