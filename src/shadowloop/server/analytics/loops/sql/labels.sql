-- The labels that each agent can be sliced by, the commonest first.
SELECT agent, list(name ORDER BY runs DESC, name)[:$most_labels] AS names
FROM (
    SELECT agent, name, count(*) AS runs
    FROM (SELECT agent, unnest(json_keys(labels)) AS name FROM loop_runs SEMI JOIN loop_tasks USING (task))
    GROUP BY agent, name
)
GROUP BY agent
