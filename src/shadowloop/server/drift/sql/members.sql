-- The live runs in reach, each with its conversation as `unit`. A conversation that goes on after
-- it has settled is a new one, in the baseline too, or the recent ones would look short.
CREATE OR REPLACE TEMP TABLE members AS
WITH live AS (
    SELECT
        revision, run_id,
        if(started_at IS NULL, revision, 0) AS line,
        digest(conversation_key) AS conversation,
        conversation_id IS NOT NULL OR NOT complete AS may_go_on,
        coalesce(version, 'unversioned') AS version,
        epoch(coalesce(started_at, received_at)) AS started_s,
        epoch(coalesce(ended_at, started_at, received_at)) AS ended_s
    FROM runs_by_server_clock
    WHERE agent = $agent AND source = 'live'
),
in_reach AS (
    FROM live
    WHERE started_s <= $now_s
      AND (ended_s >= $since_s OR ended_s BETWEEN $pinned_since_s AND $pinned_until_s)
),
gaps AS (
    SELECT *, started_s - max(ended_s) OVER earlier > $settle_after_s AS resumes
    FROM in_reach
    WHERE may_go_on
    WINDOW earlier AS (
        PARTITION BY conversation ORDER BY started_s, run_id
        ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
    )
),
stretches AS (
    SELECT
        * EXCLUDE (resumes),
        max(if(resumes, started_s, 0)) OVER (PARTITION BY conversation ORDER BY started_s) AS since_s
    FROM gaps
    UNION ALL
    SELECT *, -1 FROM in_reach WHERE NOT may_go_on
)
SELECT
    digest((conversation, since_s)) AS unit, revision, run_id, line, version,
    ended_s + if(may_go_on, $settle_after_s, 0) AS settles_s
FROM stretches
