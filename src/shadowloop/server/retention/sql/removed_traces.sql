-- The traces being removed, as a table that the other queries join.
-- All the rows of a trace share its revision.
CREATE TEMP TABLE removed_traces AS
SELECT revision, trace_id
FROM stored.traces
SEMI JOIN (SELECT unnest($traces::VARCHAR[]) AS trace_id) USING (trace_id)
