-- Makes `live`: the runs of an agent's live traffic, each with its conversation.
-- Trials are not live traffic. They have a number or no times, or they are the named cases of a
-- version most of whose named cases were tried more than once.
CREATE OR REPLACE TEMP TABLE live AS
WITH attempts AS (
    SELECT
        trial_id,
        version,
        trial IS NULL AND has_times AS may_be_live,
        can_continue,
        case_id,
        count(*) OVER (PARTITION BY case_id) > 1 AS is_repeated
    FROM stored.conversations
    WHERE agent = $agent AND source = 'live'
),
members AS (
    SELECT
        trial_id,
        run_id,
        coalesce(runs.version, 'unversioned') AS version,
        may_be_live,
        can_continue,
        is_repeated,
        -- An import can name a case by its conversation's id.
        attempts.case_id <> coalesce(conversation_id, run_id)
            OR (is_repeated AND sender IS NULL) AS is_named,
        conversation_key,
        epoch(least(started_at, received_at)) AS began_s
    FROM attempts
    JOIN stored.trial_runs USING (trial_id)
    JOIN stored.runs USING (run_id)
    -- Until a run is complete, its version may not be known.
    WHERE runs.agent = $agent AND (runs.complete OR runs.version IS NOT NULL)
),
tested AS (
    SELECT version FROM members WHERE is_named GROUP BY version HAVING avg(is_repeated::INT) >= 0.5
)
SELECT trial_id, conversation_key, run_id, version, can_continue, began_s
FROM members
WHERE may_be_live AND NOT (is_named AND version IN (FROM tested))
