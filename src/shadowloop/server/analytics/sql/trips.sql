-- Returns the breaker trips of each version and rule, with the longest run as an example.
SELECT
    agent, version, source, mode, rule,
    count(*) AS runs,
    count(*) FILTER (status = 'tripped') AS stopped,
    count(*) FILTER (success) AS successful,
    arg_max(detail, (steps, run_id, detail)) AS example,
    arg_max(run_id, (steps, run_id)) AS example_run_id
FROM scoped_findings
WHERE NOT (is_side_effect OR is_assertion)
GROUP BY ALL
ORDER BY agent, runs DESC, version, source, rule, mode
