-- The agents that may be given a label, the configured and the busiest first.
SELECT left(agent, $max_length) AS name, max(epoch_us(received_at)) AS last_us
FROM runs
WHERE source <> 'replay'
GROUP BY name
ORDER BY bool_or(list_contains($configured, agent)) DESC, count(*) DESC, name
LIMIT $max_names
