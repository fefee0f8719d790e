-- Returns when `serve` first had the candidate with this digest. It is NULL if it never had.
SELECT epoch(min(started_at)) AS since_s
FROM stored.starts
WHERE list_contains(candidates, $digest)
