-- The calls and failures of each tool in finished live runs.
WITH counted AS (
    SELECT agent, tool, count(*) AS calls, count(*) FILTER (failed) AS failures
    FROM tool_calls
    JOIN scope USING (run_id)
    WHERE source = 'live' AND complete
    GROUP BY ALL
)
SELECT
    counted.agent,
    coalesce(tools.name, $other) AS tool,
    sum(calls) AS calls,
    sum(failures) AS failures
FROM counted
LEFT JOIN (FROM admitted WHERE kind = 'tool') AS tools
    ON tools.agent = counted.agent AND tools.name = left(counted.tool, $max_length)
GROUP BY ALL
