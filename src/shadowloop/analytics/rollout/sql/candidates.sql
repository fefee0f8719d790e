-- Every version that has been compared with its agent's present reference.
SELECT agent, coalesce(candidate, 'unversioned') AS candidate
FROM stored.pair_summaries AS pairs
JOIN stored.agents USING (agent)
WHERE pairs.reference IS NOT DISTINCT FROM agents.reference AND ($agent IS NULL OR agent = $agent)
GROUP BY ALL
ORDER BY ALL
