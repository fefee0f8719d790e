-- About $max_traces of the oldest traces that came before $cutoff, and that no later one keeps.
WITH RECURSIVE dated AS (
    SELECT
        trace_id, received_at, names, conversations, conversations || dependents AS links, is_lasting,
        -- Its sender's clock speaks for it too, in case that of its receiver was behind.
        received_at >= $cutoff
            OR began_ns // 1000 BETWEEN epoch_us($cutoff) AND epoch_us($now) AS is_recent
    FROM stored.traces
),
old AS (
    FROM dated WHERE NOT is_recent AND NOT is_lasting
),
old_names AS (
    SELECT trace_id, unnest(names) AS name, links FROM old
),
recent_links AS (
    SELECT unnest(links) AS name FROM dated WHERE is_recent
),
-- A trace can hold runs of several conversations, so one that is kept keeps others in turn.
kept AS (
    SELECT trace_id, links FROM old_names SEMI JOIN recent_links USING (name)
    UNION
    SELECT trace_id, links
    FROM old_names
    JOIN (SELECT unnest(links) AS name FROM kept) USING (name)
),
expired AS (
    SELECT
        trace_id,
        coalesce(conversations[1], trace_id) AS conversation,
        max(received_at) OVER (PARTITION BY conversation) AS ended_at
    FROM old
    ANTI JOIN kept USING (trace_id)
),
oldest AS (
    SELECT trace_id FROM expired QUALIFY rank() OVER (ORDER BY ended_at, conversation) <= $max_traces
),
-- Feedback came later than its runs, but is of no use without them.
spent_feedback AS (
    SELECT feedback.trace_id
    FROM (SELECT trace_id, unnest(run_ids) AS run_id FROM stored.feedback) AS feedback
    JOIN stored.runs USING (run_id)
    LEFT JOIN oldest ON oldest.trace_id = runs.trace_id
    WHERE feedback.trace_id NOT IN (SELECT trace_id FROM stored.feedback WHERE len(run_ids) = 0)
    GROUP BY feedback.trace_id
    HAVING bool_and(oldest.trace_id IS NOT NULL)
)
FROM oldest UNION FROM spent_feedback
