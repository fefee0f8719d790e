SELECT
    scope.agent,
    coalesce(tools.name, $other) AS tool,
    count(*) AS calls,
    count(*) FILTER (failed) AS failures
FROM scope
JOIN tool_calls USING (run_id)
LEFT JOIN (FROM admitted WHERE kind = 'tool') AS tools
    ON tools.agent = scope.agent AND tools.name = left(tool_calls.tool, $longest)
WHERE source = 'live' AND complete
GROUP BY ALL
