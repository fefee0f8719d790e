-- The rates of one $measure, with the sums by case that their intervals need. A band is named by its
-- lower edge.
WITH errors AS (
    SELECT task, tool, count(*) AS errors, count(*) FILTER (recovered) AS recovered
    FROM loop_calls
    WHERE failed AND $measure IN ('after_error', 'without_error', 'recovered')
    GROUP BY task, tool
),
judged AS NOT MATERIALIZED (
    SELECT
        *,
        CASE $measure
            WHEN 'steps' THEN steps WHEN 'turns' THEN turns WHEN 'window_share' THEN window_share
        END AS amount
    FROM loop_slices
    WHERE success IS NOT NULL AND CASE $measure
        WHEN 'after_error' THEN task IN (SELECT task FROM errors)
        WHEN 'without_error' THEN task NOT IN (SELECT task FROM errors)
        ELSE $measure <> 'recovered'
    END
),
observations AS NOT MATERIALIZED (
    SELECT
        agent, place, case_digest, last_run_id,
        list_max([edge FOR edge IN $edges::DOUBLE[] IF edge <= amount]) AS band,
        NULL::TEXT AS tool,
        success::INTEGER AS hits,
        1 AS total
    FROM judged
    UNION ALL
    SELECT agent, place, case_digest, last_run_id, NULL, tool, success::INTEGER, 1
    FROM judged
    JOIN errors USING (task)
    WHERE $measure = 'after_error'
    UNION ALL
    SELECT agent, place, case_digest, last_run_id, NULL, unnest([NULL, tool]), recovered, errors
    FROM loop_slices
    JOIN errors USING (task)
    WHERE $measure = 'recovered'
),
by_case AS (
    SELECT
        agent, place, band, tool,
        sum(hits)::DOUBLE AS d,
        sum(total)::DOUBLE AS n,
        min(last_run_id) FILTER (hits < total) AS missed_run_id
    FROM observations
    GROUP BY agent, place, band, tool, case_digest
)
SELECT
    agent, place, $measure AS measure, band, tool,
    sum(d)::BIGINT AS hits,
    sum(n)::BIGINT AS total,
    count(*) AS cases,
    [sum(d * d), sum(d * n), sum(n * n)] AS products,
    min(missed_run_id) AS missed_run_id
FROM by_case
GROUP BY agent, place, band, tool
ORDER BY agent, place, band NULLS LAST, tool
