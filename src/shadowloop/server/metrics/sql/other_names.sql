-- The versions, tools and rules of these agents that may be given a label, the latest first.
WITH agent_runs AS NOT MATERIALIZED (
    SELECT run_id, left(agent, $max_length) AS agent, version, source, epoch_us(received_at) AS at_us
    FROM runs
    WHERE list_contains($agents, left(agent, $max_length)) AND source <> 'replay'
),
live AS NOT MATERIALIZED (
    FROM agent_runs WHERE source = 'live'
),
used AS (
    SELECT 'version' AS kind, agent, coalesce(version, 'unversioned') AS name, max(at_us) AS last_us,
        count(*) AS uses
    FROM agent_runs
    GROUP BY ALL
    UNION ALL
    SELECT 'tool', agent, tool, max(at_us), count(*) FROM tool_calls JOIN live USING (run_id) GROUP BY ALL
    UNION ALL
    SELECT 'rule', agent, rule, max(at_us), count(*) FROM findings JOIN live USING (run_id) GROUP BY ALL
),
names AS (
    SELECT kind, agent, left(name, $max_length) AS name, max(last_us) AS last_us, sum(uses) AS uses
    FROM used
    WHERE name IS NOT NULL
    GROUP BY ALL
)
SELECT kind, agent, name, last_us
FROM names
QUALIFY row_number() OVER (PARTITION BY kind, agent ORDER BY last_us DESC, uses DESC, name) <= $max_names
ORDER BY last_us DESC, uses DESC, name, kind, agent
