-- Operators' decisions that cannot agree with any run because of a name: a case that the agent
-- never had, or a tool that it spells in another letter case.
WITH decisions AS (
    SELECT run_id, agent, case_id FROM scope WHERE source = 'human' AND steps = 0
),
agents_runs AS (
    SELECT run_id, agent, case_id
    FROM runs
    SEMI JOIN decisions USING (agent)
    WHERE source IN ('live', 'shadow')
),
agents_tools AS (
    SELECT DISTINCT agent, tool FROM agents_runs JOIN tool_calls USING (run_id)
),
unknown_tools AS (
    SELECT DISTINCT agent, case_id, tool
    FROM decisions
    JOIN tool_calls USING (run_id)
    ANTI JOIN agents_tools USING (agent, tool)
)
SELECT agent, count(*) AS cases, min(case_id) AS example, NULL AS tool, NULL AS agents_tool
FROM decisions
ANTI JOIN agents_runs USING (agent, case_id)
GROUP BY agent
UNION ALL
SELECT written.agent, count(*), min(case_id), written.tool, known.tool
FROM unknown_tools AS written
JOIN agents_tools AS known ON known.agent = written.agent AND lower(known.tool) = lower(written.tool)
GROUP BY ALL
ORDER BY 1, 2 DESC, 4, 5
