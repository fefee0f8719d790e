-- Returns the rates of one $measure in each slice, with the sums of products by case that
-- `clustered_interval` needs. A band is named by its lower edge.
WITH errors AS (
    SELECT task, tool, count(*) AS errors, count(*) FILTER (recovered) AS recovered
    FROM loop_calls
    WHERE failed AND $measure IN ('after_error', 'without_error', 'recovered')
    GROUP BY task, tool
),
with_outcome AS NOT MATERIALIZED (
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
        agent, slice_rank, case_digest, last_run_id,
        list_max([edge FOR edge IN $edges::DOUBLE[] IF edge <= amount]) AS band,
        NULL::TEXT AS tool,
        success::INTEGER AS hits,
        1 AS total
    FROM with_outcome
    UNION ALL
    SELECT agent, slice_rank, case_digest, last_run_id, NULL, tool, success::INTEGER, 1
    FROM with_outcome
    JOIN errors USING (task)
    WHERE $measure = 'after_error'
    UNION ALL
    SELECT agent, slice_rank, case_digest, last_run_id, NULL, unnest([NULL, tool]), recovered, errors
    FROM loop_slices
    JOIN errors USING (task)
    WHERE $measure = 'recovered'
),
by_case AS (
    SELECT
        agent, slice_rank, band, tool,
        sum(hits)::DOUBLE AS case_hits,
        sum(total)::DOUBLE AS case_total,
        min(last_run_id) FILTER (hits < total) AS failed_run_id
    FROM observations
    GROUP BY agent, slice_rank, band, tool, case_digest
)
SELECT
    agent, slice_rank, $measure AS measure, band, tool,
    sum(case_hits)::BIGINT AS hits,
    sum(case_total)::BIGINT AS total,
    count(*) AS cases,
    [sum(case_hits * case_hits), sum(case_hits * case_total), sum(case_total * case_total)]
        AS products,
    min(failed_run_id) AS failed_run_id
FROM by_case
GROUP BY agent, slice_rank, band, tool
ORDER BY agent, slice_rank, band NULLS LAST, tool
