-- Returns every agent and version that has recorded runs, whatever the report's filters.
SELECT agent, version, coalesce(version IS NOT DISTINCT FROM reference, false) AS is_reference,
    coalesce(list_position(retired_versions, version) > 0, false) AS is_retired,
    count(*) AS runs, max(epoch_us(active_at)) AS last_ended_us
FROM stored.runs
JOIN stored.agents USING (agent)
WHERE source IN ('live', 'human')
GROUP BY ALL
ORDER BY agent, version
