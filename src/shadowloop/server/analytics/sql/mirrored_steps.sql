-- Returns an agent's recent live steps, how many outcomes its shadows have for them, and how many
-- questions wait for the default judge, which takes only those of step mode.
WITH recent AS (
    FROM stored.runs WHERE agent = $agent AND source = 'live' AND epoch_us(started_at) >= $since_us
)
SELECT
    coalesce(sum(steps), 0) AS recorded,
    coalesce(sum(steps) FILTER (labels ->> 'channel' = $channel), 0) AS recorded_in_channel,
    (SELECT count(*) FROM stored.shadow_steps SEMI JOIN recent USING (run_id)) AS mirrored,
    (
        SELECT count(*) FROM stored.judge_questions
        WHERE result IS NULL
          AND reference_run_id IN (SELECT run_id FROM recent)
          AND run_id IN (SELECT run_id FROM stored.runs WHERE mode = 'step')
    ) AS unjudged
FROM recent
