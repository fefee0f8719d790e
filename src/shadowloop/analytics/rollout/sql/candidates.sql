-- Every version that has been compared with its agent's reference.
SELECT agent, coalesce(candidate, 'unversioned') AS candidate
FROM stored.comparisons
WHERE candidate IS DISTINCT FROM reference AND ($agent IS NULL OR agent = $agent)
GROUP BY ALL
ORDER BY ALL
