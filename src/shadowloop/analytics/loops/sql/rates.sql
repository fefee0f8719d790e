-- Every rate, with the sums by case that its interval needs. A band is named by its lower edge.
WITH errors AS (
    SELECT task, tool, count(*) AS errors, count(*) FILTER (recovered) AS recovered
    FROM loop_calls
    WHERE failed
    GROUP BY task, tool
),
judged AS (
    SELECT *, task IN (SELECT task FROM errors) AS had_error FROM loop_slices WHERE success IS NOT NULL
),
by_task AS (
    SELECT task, place, 'success' AS measure, NULL::DOUBLE AS band, NULL::TEXT AS tool FROM judged
    UNION ALL
    SELECT task, place, 'steps', list_max([edge FOR edge IN $depth_edges IF edge <= steps]), NULL
    FROM judged
    UNION ALL
    SELECT task, place, 'turns', list_max([edge FOR edge IN $depth_edges IF edge <= turns]), NULL
    FROM judged
    UNION ALL
    SELECT
        task, place, 'window_share',
        list_max([edge FOR edge IN $share_edges IF edge <= window_share]), NULL
    FROM judged
    UNION ALL
    SELECT task, place, if(had_error, 'after_error', 'without_error'), NULL, NULL FROM judged
    UNION ALL
    SELECT task, place, 'after_error', NULL, tool FROM judged JOIN errors USING (task)
),
observations AS (
    SELECT
        agent, place, measure, band, tool, case_id, success::INTEGER AS hits, 1 AS total,
        last_run_id AS run_id
    FROM by_task
    JOIN judged USING (task, place)
    UNION ALL
    SELECT
        agent, place, 'recovered', NULL, unnest([NULL, tool]), case_id, recovered, errors, last_run_id
    FROM loop_slices
    JOIN errors USING (task)
),
by_case AS (
    SELECT
        agent, place, measure, band, tool,
        sum(hits)::DOUBLE AS d,
        sum(total)::DOUBLE AS n,
        min(run_id) FILTER (hits < total) AS missed_run_id
    FROM observations
    GROUP BY agent, place, measure, band, tool, case_id
)
SELECT
    agent, place, measure, band, tool,
    sum(d)::BIGINT AS hits,
    sum(n)::BIGINT AS total,
    count(*) AS cases,
    [sum(d * d), sum(d * n), sum(n * n)] AS products,
    min(missed_run_id) AS missed_run_id
FROM by_case
GROUP BY agent, place, measure, band, tool
ORDER BY agent, place, measure, band NULLS LAST, tool
