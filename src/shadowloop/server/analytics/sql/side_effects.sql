-- Returns the side effects that each version attempted and the sandbox refused, with an example.
SELECT
    agent, version, source, mode, rule, detail,
    count(DISTINCT run_id) AS runs,
    min(case_id) AS example_case_id,
    arg_min(run_id, (case_id, run_id)) AS example_run_id
FROM scoped_findings
WHERE is_side_effect
GROUP BY agent, version, source, mode, rule, detail
QUALIFY row_number() OVER (
    PARTITION BY agent, version, rule ORDER BY runs DESC, detail, source, mode
) <= 10
ORDER BY agent, runs DESC, version, rule, detail, source, mode
