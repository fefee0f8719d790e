-- The traces that go by one of these names, of a conversation, a user or a trace.
WITH every_name AS (
    SELECT revision, unnest(names || users) AS name FROM stored.traces
),
found AS (
    SELECT revision
    FROM every_name
    SEMI JOIN (SELECT unnest($names::VARCHAR[]) AS name) USING (name)
)
SELECT trace_id, began_ns, conversations, dependents
FROM stored.traces
SEMI JOIN found USING (revision)
