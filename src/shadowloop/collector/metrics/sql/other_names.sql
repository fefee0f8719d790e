-- The versions, tools and rules of these agents that may be given a label, the latest first.
WITH own AS (
    SELECT run_id, left(agent, $longest) AS agent, version, source, epoch_us(received_at) AS at_us
    FROM runs
    WHERE list_contains($agents, left(agent, $longest)) AND source <> 'replay'
),
live AS (
    FROM own WHERE source = 'live'
),
used AS (
    SELECT 'version' AS kind, agent, coalesce(version, 'unversioned') AS name, at_us FROM own
    UNION ALL
    SELECT 'tool', agent, tool, at_us FROM live JOIN tool_calls USING (run_id)
    UNION ALL
    SELECT 'rule', agent, rule, at_us FROM live JOIN findings USING (run_id)
),
names AS (
    SELECT kind, agent, left(name, $longest) AS name, max(at_us) AS last_us, count(*) AS uses
    FROM used
    WHERE name IS NOT NULL
    GROUP BY ALL
)
SELECT kind, agent, name, last_us
FROM names
QUALIFY row_number() OVER (PARTITION BY kind, agent ORDER BY last_us DESC, uses DESC, name) <= $most
ORDER BY last_us DESC, uses DESC, name, kind, agent
