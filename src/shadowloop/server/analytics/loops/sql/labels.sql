-- Returns the labels that each agent can be sliced by, the commonest first.
WITH run_labels AS (
    SELECT agent, unnest(json_keys(labels)) AS name FROM loop_runs SEMI JOIN loop_tasks USING (task)
),
label_counts AS (
    SELECT agent, name, count(*) AS runs FROM run_labels GROUP BY agent, name
)
SELECT agent, list(name ORDER BY runs DESC, name)[:$max_labels] AS names
FROM label_counts
GROUP BY agent
