-- Returns the matching replays with their progress and cost, the newest first. A trial that has not
-- begun is in `replay_members`, but has no row in `replay_trials`.
WITH chosen AS (
    FROM stored.replays
    WHERE ($replay_id IS NULL OR replay_id = $replay_id) AND ($agent IS NULL OR agent = $agent)
),
by_candidate AS (
    SELECT
        replay_id, member.candidate,
        list(DISTINCT member.condition) AS conditions,
        count(*) AS planned,
        count(*) FILTER (finished) AS finished,
        coalesce(exact_sum(charged_usd), 0) AS charged_usd,
        coalesce(bool_or(is_estimate), false) AS is_estimate
    FROM stored.replay_members AS member
    SEMI JOIN chosen USING (replay_id)
    LEFT JOIN stored.replay_trials USING (run_id)
    GROUP BY replay_id, member.candidate
)
SELECT
    replay_id, agent, suite, seed,
    epoch_us(started_at) AS started_us,
    list(candidate ORDER BY candidate) AS candidates,
    list(planned - finished ORDER BY candidate) AS unfinished,
    list_sort(list_distinct(flatten(list(conditions)))) AS conditions,
    sum(planned)::BIGINT AS planned,
    sum(finished)::BIGINT AS finished,
    nullif(round(exact_sum(charged_usd), 9), if(bool_or(is_estimate), 0, NULL)) AS charged_usd,
    bool_or(is_estimate) AS is_estimate
FROM chosen
JOIN by_candidate USING (replay_id)
GROUP BY replay_id, agent, suite, seed, started_at
ORDER BY started_at DESC, replay_id
