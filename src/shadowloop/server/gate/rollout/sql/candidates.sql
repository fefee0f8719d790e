-- Returns every version that was compared with its agent's current reference, except retired ones.
SELECT agent, coalesce(candidate, 'unversioned') AS candidate
FROM stored.pair_summaries AS pairs
JOIN stored.agents USING (agent)
WHERE pairs.reference IS NOT DISTINCT FROM agents.reference
  AND ($agent IS NULL OR agent = $agent)
  AND (definition IS NOT NULL OR list_position(retired_versions, candidate) IS NULL)
GROUP BY ALL
ORDER BY ALL
