-- Creates `scoped_findings`: the findings of the report's runs. A side effect that the sandbox
-- refused is not a breaker's trip.
CREATE TEMP VIEW scoped_findings AS
SELECT *, rule IN ('blocked_connection', 'blocked_write', 'hosted_tool') AS is_side_effect
FROM scope
JOIN findings USING (run_id)
