-- Every definition that has shadowed this agent, the one used last first.
SELECT candidate, mode, definition
FROM shadow_steps
WHERE agent = $agent
GROUP BY ALL
ORDER BY max(started_at) DESC, definition, candidate, mode
