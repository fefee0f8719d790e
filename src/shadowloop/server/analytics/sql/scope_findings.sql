-- An attempt at a side effect is something that confinement refused, and no breaker's trip.
CREATE TEMP VIEW scoped_findings AS
SELECT *, rule IN ('blocked_connection', 'blocked_write', 'hosted_tool') AS is_side_effect
FROM scope
JOIN findings USING (run_id)
