-- The totals of all, new and drawn cases, and what is needed to explain why there are none.
SELECT
    count(*) AS cases,
    count(*) FILTER (is_new AND NOT is_drawn) AS new,
    count(*) FILTER (is_drawn) AS drawn,
    (SELECT count(*) FROM trials WHERE NOT complete) AS unfinished,
    (SELECT epoch_us(max(received_at)) FROM member_runs) AS until_us,
    (SELECT list(DISTINCT version ORDER BY version) FILTER (version IS NOT NULL) FROM trials WHERE steps > 0) AS versions
FROM cases
