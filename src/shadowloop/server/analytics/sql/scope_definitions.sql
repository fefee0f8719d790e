-- An edited candidate is a new test, so the report shows the definition that was used last.
CREATE TEMP TABLE newest AS
SELECT agent, candidate, mode, first(definition ORDER BY last_at DESC, definition) AS definition
FROM (SELECT agent, candidate, mode, definition, max(started_at) AS last_at FROM shadow_steps GROUP BY ALL)
GROUP BY ALL
