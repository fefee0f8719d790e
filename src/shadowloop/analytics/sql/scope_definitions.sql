-- An edited candidate is a new test, so the report shows the definition that was used last.
CREATE TEMP TABLE newest AS
SELECT agent, candidate, mode, arg_max(definition, started_at) AS definition
FROM shadow_steps
GROUP BY ALL
