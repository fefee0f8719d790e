-- An agent's recent live steps, and how many outcomes its shadows have for them.
WITH recent AS (
    FROM stored.runs WHERE agent = $agent AND source = 'live' AND epoch_us(started_at) >= $since_us
)
SELECT
    (SELECT coalesce(sum(steps), 0) FROM recent) AS recorded,
    (SELECT count(*) FROM stored.shadow_steps SEMI JOIN recent USING (run_id)) AS mirrored
