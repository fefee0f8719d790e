SELECT agent, candidate, definition, min(epoch_us(added_at)) AS added_us
FROM stored.candidates
GROUP BY ALL
