-- Creates `members`: the live runs in the time range, each with a hash of its conversation. A
-- conversation that continues after it has settled counts as a new one. That holds for the baseline
-- too, or the recent conversations would look short.
CREATE OR REPLACE TEMP TABLE members AS
WITH live AS (
    SELECT
        revision, run_id,
        if(started_at IS NULL, revision, 0) AS import_order,
        digest(conversation_key) AS conversation,
        conversation_id IS NOT NULL OR NOT complete AS may_continue,
        coalesce(version, 'unversioned') AS version,
        epoch(coalesce(started_at, received_at)) AS started_s,
        epoch(coalesce(ended_at, started_at, received_at)) AS ended_s
    FROM runs_by_server_clock
    WHERE agent = $agent AND source = 'live'
),
in_range AS (
    FROM live
    WHERE started_s <= $now_s
      AND (ended_s >= $since_s OR ended_s BETWEEN $pinned_since_s AND $pinned_until_s)
),
gaps AS (
    SELECT *, started_s - max(ended_s) OVER earlier > $settle_after_s AS resumes
    FROM in_range
    WHERE may_continue
    WINDOW earlier AS (
        PARTITION BY conversation ORDER BY started_s, run_id
        ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
    )
),
sessions AS (
    SELECT
        * EXCLUDE (resumes),
        max(if(resumes, started_s, 0)) OVER (PARTITION BY conversation ORDER BY started_s) AS since_s
    FROM gaps
    UNION ALL
    SELECT *, -1 FROM in_range WHERE NOT may_continue
)
SELECT
    digest((conversation, since_s)) AS conversation_hash, revision, run_id, import_order, version,
    ended_s + if(may_continue, $settle_after_s, 0) AS settles_s
FROM sessions
