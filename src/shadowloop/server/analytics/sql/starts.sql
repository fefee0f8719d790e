-- Returns the recorded starts of shadowing with their candidates, the newest first.
SELECT epoch_us(started_at) AS started_us, candidates, occasion
FROM stored.starts
ORDER BY started_at DESC, occasion, candidates
