-- Returns the tools that an agent chose in compared cases, and that no operator ever used.
WITH operators_tools AS (
    SELECT DISTINCT agent, unnest([name_key(tool), if(effect = 'handoff', '(handoff)', NULL)]) AS tool
    FROM runs
    JOIN tool_calls USING (run_id)
    WHERE source = 'human'
),
chosen AS (
    SELECT *, unnest(list_distinct(only_agent)) AS tool FROM operator_pairs
    UNION ALL
    SELECT *, '(handoff)' FROM operator_pairs WHERE agent_handoff
),
by_case AS (
    SELECT
        agent, reference, candidate, mode, unit, tool, case_id,
        count(*) AS pairs,
        min(agent_run_id) AS run_id
    FROM chosen
    ANTI JOIN operators_tools AS used
        ON used.agent = chosen.agent AND used.tool = if(chosen.tool = '(handoff)', chosen.tool, name_key(chosen.tool))
    GROUP BY ALL
)
SELECT
    agent, reference, candidate, mode, unit, tool,
    count(*) AS cases,
    sum(pairs)::BIGINT AS pairs,
    min({case_id: case_id, run_id: run_id}, 100) AS examples
FROM by_case
GROUP BY agent, reference, candidate, mode, unit, tool
ORDER BY agent, cases DESC, tool, reference, candidate, unit
