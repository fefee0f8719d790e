-- Returns how many cases have an operator's decision but no run of the agent.
WITH decisions AS (
    SELECT agent, case_id FROM scope WHERE source = 'human' AND steps = 0
),
agents_runs AS (
    SELECT agent, case_id FROM runs WHERE source IN ('live', 'shadow')
)
SELECT agent, count(*) AS cases, min(case_id) AS example
FROM decisions
ANTI JOIN agents_runs USING (agent, case_id)
GROUP BY agent
ORDER BY agent
