-- Returns the confusion matrix of operators' actions against what the agent did in their place.
-- Calls of one tool are matched with each other first, and the rest in the order of their names.
WITH raw_actions AS (
    SELECT pair_id, 'operator' AS side, tool
    FROM operator_pairs
    JOIN tool_calls ON run_id = operator_run_id
    WHERE CASE mode
        WHEN 'step' THEN tool_calls.step = operator_pairs.step
        ELSE effect = 'write' AND failed IS NOT true
    END
    UNION ALL
    SELECT pair_id, 'only operator', unnest(only_operator) FROM operator_pairs
    UNION ALL
    SELECT pair_id, 'only agent', unnest(only_agent) FROM operator_pairs
    UNION ALL
    SELECT pair_id, 'operator', '(handoff)' FROM operator_pairs WHERE operator_handoff
    UNION ALL
    SELECT pair_id, if(operator_handoff, 'only operator', 'only agent'), '(handoff)'
    FROM operator_pairs
    WHERE operator_handoff <> agent_handoff
),
agents_tools AS (
    SELECT DISTINCT agent, tool
    FROM runs
    JOIN tool_calls USING (run_id)
    SEMI JOIN operator_pairs USING (agent)
    WHERE source <> 'human'
),
tools AS (
    SELECT agent, tool, true AS is_used_by_agent FROM agents_tools
    UNION ALL
    SELECT DISTINCT agent, tool, false
    FROM raw_actions
    JOIN operator_pairs USING (pair_id)
    ANTI JOIN agents_tools USING (agent, tool)
),
-- A tool is shown as the agent spells it, also in a case in which the agent did not call it.
spellings AS (
    SELECT
        agent, tool,
        if(is_used_by_agent OR tool = '(handoff)', tool, first(tool) OVER same_name) AS spelling
    FROM tools
    WINDOW same_name AS (
        PARTITION BY agent, name_key(tool), tool = '(handoff)' ORDER BY is_used_by_agent DESC, tool DESC
    )
),
actions AS (
    SELECT pair_id, side, spelling AS tool
    FROM raw_actions
    JOIN operator_pairs USING (pair_id)
    JOIN spellings USING (agent, tool)
),
by_tool AS (
    SELECT
        pair_id, tool,
        count(*) FILTER (side = 'only operator') AS missed,
        count(*) FILTER (side = 'only agent') AS extra,
        greatest(count(*) FILTER (side = 'operator') - missed, 0) AS identical,
        least(missed, extra) AS other_arguments
    FROM actions
    GROUP BY pair_id, tool
),
left_over AS (
    SELECT
        pair_id,
        flatten(list(repeat([tool], missed - other_arguments) ORDER BY tool)) AS operator_tool,
        flatten(list(repeat([tool], extra - other_arguments) ORDER BY tool)) AS agent_tool
    FROM by_tool
    GROUP BY pair_id
),
cells (pair_id, operator_tool, agent_tool, actions, other_arguments) AS (
    SELECT pair_id, tool, tool, identical + other_arguments, other_arguments
    FROM by_tool
    WHERE identical + other_arguments > 0
    UNION ALL
    SELECT pair_id, unnest(operator_tool), unnest(agent_tool), 1, 0 FROM left_over
    UNION ALL
    SELECT pair_id, NULL, NULL, 1, 0 FROM operator_pairs ANTI JOIN by_tool USING (pair_id)
)
SELECT
    agent, reference, candidate, mode, unit,
    coalesce(operator_tool, if(mode = 'step', '(reply)', '(nothing)')) AS operator_action,
    coalesce(agent_tool, if(kind = 'failed', '(no answer)', if(mode = 'step', '(reply)', '(nothing)')))
        AS agent_action,
    sum(actions)::BIGINT AS actions,
    sum(other_arguments)::BIGINT AS other_arguments
FROM cells
JOIN operator_pairs USING (pair_id)
GROUP BY ALL
ORDER BY agent, actions DESC, operator_action, agent_action, reference, candidate, unit
