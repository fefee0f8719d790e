-- Returns the canary's and the reference's conversations, in the order in which they began. Where
-- both versions served one conversation, each has a row for its own runs.
WITH parts AS (
    SELECT
        trial_id,
        version,
        version = $canary AS is_canary,
        min(began_s) AS began_s,
        any_value(can_continue) AS can_continue,
        count(DISTINCT version) OVER (PARTITION BY any_value(conversation_key)) > 1 AS is_shared
    FROM live
    WHERE version IN ($canary, $reference)
    GROUP BY trial_id, version
),
placed AS (
    SELECT
        *,
        count(*) FILTER (is_canary) OVER in_order AS canaries,
        count(*) FILTER (NOT is_canary) OVER in_order AS references_before
    FROM parts
    WHERE NOT is_canary OR began_s >= $since_s
    WINDOW in_order AS (ORDER BY began_s, trial_id, version ROWS UNBOUNDED PRECEDING)
),
-- A version stops being a canary some time after it has taken over. Later changes are drift.
ending AS (SELECT max(began_s) + $horizon_s FROM placed WHERE NOT is_canary),
canary AS (
    FROM placed
    WHERE is_canary AND (began_s <= (FROM ending) OR canaries <= $horizon_conversations)
    ORDER BY canaries DESC
    LIMIT $max_conversations
),
-- Of the reference's, those that can be matched: the last before each of the canary's, and the
-- last few hundred at each hour of the day.
reference AS (
    FROM placed
    WHERE NOT is_canary
      AND canaries >= (SELECT min(canaries) - 1 FROM canary)
      AND began_s <= (SELECT max(began_s) + 3600 FROM canary)
    QUALIFY row_number() OVER (PARTITION BY canaries ORDER BY references_before DESC) <= $partners
        OR row_number() OVER (
            PARTITION BY canaries = 0, floor(began_s / 3600) % 24 ORDER BY references_before DESC
        ) <= 500
),
chosen AS (FROM canary UNION ALL FROM reference),
members AS (SELECT trial_id, version, run_id, live.began_s FROM live SEMI JOIN chosen USING (trial_id, version)),
calls AS (
    SELECT
        run_id,
        arg_max(tool, position) FILTER (failed) AS failed_tool,
        min(tool) FILTER (effect = 'handoff') AS handoff
    FROM stored.tool_calls SEMI JOIN members USING (run_id)
    WHERE failed OR effect = 'handoff'
    GROUP BY run_id
),
found AS (
    SELECT
        run_id,
        min(rule) FILTER (NOT is_assertion) AS trip,
        min(rule) FILTER (is_assertion) AS assertion
    FROM stored.findings SEMI JOIN members USING (run_id)
    WHERE NOT is_warning AND judge_model IS NULL
    GROUP BY run_id
),
totals AS (
    SELECT
        trial_id,
        members.version,
        count(*) AS runs,
        count(*) FILTER (NOT complete) AS unfinished,
        epoch(max(coalesce(active_at, received_at))) AS active_s,
        arg_max(success, members.began_s)::INT AS success,
        count(*) FILTER (NOT success) AS unsuccessful,
        count(*) FILTER (success AND status NOT IN ('error', 'tripped')) AS successes,
        count(*) FILTER (status = 'error') AS errors,
        count(*) FILTER (status IN ('error', 'tripped') OR NOT success) AS failures,
        count(*) FILTER (status = 'tripped' OR trip IS NOT NULL) AS trips,
        count(assertion) AS assertions,
        count(handoff) AS handoffs,
        count(failed_tool) AS tool_errors,
        CASE WHEN bool_and(cost_usd IS NOT NULL OR steps = 0) THEN exact_sum(cost_usd) END AS cost_usd,
        exact_avg(duration_s) AS duration_s,
        avg(greatest(steps, 1)) AS steps,
        -- The marks are those of pipeline/run_marks.py. They name an error's class, not its text.
        count(*) FILTER (list_has_any(marks, ['refusal', 'empty'])) AS refusals,
        min([split_part(mark, ':', 2) FOR mark IN marks IF mark LIKE 'raised:_%:run'][1]) AS error,
        min(failed_tool) AS failed_tool,
        min(trip) AS trip,
        min(assertion) AS assertion,
        min(handoff) AS handoff
    FROM members
    JOIN stored.runs USING (run_id)
    LEFT JOIN calls USING (run_id)
    LEFT JOIN found USING (run_id)
    GROUP BY ALL
)
SELECT * EXCLUDE (trial_id, version, canaries)
FROM chosen JOIN totals USING (trial_id, version)
ORDER BY canaries + references_before
