-- Creates `newest`: the definition that each candidate used last. An edited candidate is a new
-- test, so the report shows only that one.
CREATE TEMP TABLE newest AS
WITH last_uses AS (
    SELECT agent, candidate, mode, definition, max(started_at) AS last_at
    FROM shadow_steps
    GROUP BY ALL
)
SELECT agent, candidate, mode, first(definition ORDER BY last_at DESC, definition) AS definition
FROM last_uses
GROUP BY ALL
