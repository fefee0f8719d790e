-- An agent's live conversations from $from_ns to $to_ns, with up to $before that came earlier
-- (since $since_ns) and $after that came later.
-- `new_index` and `replaced` belong to the segment that is being written.
WITH live AS NOT MATERIALIZED (
    SELECT order_ns, received_ns, version, is_repeated, case_key
    FROM (FROM stored.index ANTI JOIN replaced USING (revision) UNION ALL FROM new_index)
    WHERE agent = $agent AND order_ns >= $since_ns
),
earlier AS (
    FROM live
    WHERE order_ns < $from_ns
    ORDER BY order_ns DESC, received_ns DESC, case_key DESC
    LIMIT $before
),
later AS (
    SELECT order_ns FROM live WHERE order_ns > $to_ns ORDER BY order_ns LIMIT $after
),
onward AS (
    FROM live
    WHERE order_ns >= $from_ns AND order_ns <= (SELECT coalesce(max(order_ns), $to_ns) FROM later)
)
SELECT order_ns, received_ns, version, is_repeated
FROM (FROM earlier UNION ALL FROM onward)
ORDER BY order_ns, received_ns, case_key
