-- From `units` and `paired`, a row for each conversation, in the order that they began.
WITH by_evidence AS (
    SELECT
        unit, is_control, attempt, won, failed, reference_handoff, candidate_handoff,
        -- Run mode compares only writes, so of the other calls it has the path and their number.
        mode = 'run' AND NOT same_path AS strays,
        $evidence = 'replies' AND lacks_verdict AND NOT failed AS unjudged,
        CASE $evidence
            WHEN 'writes' THEN wrote
            WHEN 'calls' THEN called OR (mode = 'run' AND reference_calls + candidate_calls > 0)
            ELSE reply_differs IS NOT NULL OR unjudged OR one_replied OR missed_write OR extra_write
                OR failed
        END AS acted,
        CASE $evidence
            WHEN 'writes' THEN missed_write
            WHEN 'calls' THEN missed_call OR (strays AND candidate_calls <= reference_calls)
            ELSE reply_differs IS true OR one_replied OR missed_write OR extra_write
        END AS missed,
        CASE $evidence
            WHEN 'writes' THEN extra_write
            WHEN 'calls' THEN extra_call OR (strays AND candidate_calls >= reference_calls)
            ELSE false
        END AS extra
    FROM paired
),
-- A failed control says nothing about noise, so it counts as the same as the reference.
attempts AS (
    SELECT
        unit, is_control,
        bool_or(won) AS won,
        bool_or(failed) AS failed,
        bool_or(unjudged) AS unjudged,
        bool_or(acted AND NOT (is_control AND failed)) AS acted,
        bool_or(missed AND NOT (is_control AND failed)) AS missed,
        bool_or(extra AND NOT (is_control AND failed)) AS extra,
        bool_or(CASE WHEN is_control AND failed THEN reference_handoff ELSE candidate_handoff END)
            ::INTEGER - bool_or(reference_handoff)::INTEGER AS handoffs
    FROM by_evidence
    GROUP BY unit, is_control, attempt
),
-- Where only one side succeeded, its differences are forgiven. The control's are too, or the floor
-- would keep what the candidate's rate has lost.
charged AS (
    SELECT
        unit, is_control,
        acted::INTEGER AS acted,
        failed::INTEGER AS failed,
        (unjudged AND NOT (won OR missed OR failed))::INTEGER AS unjudged,
        (won AND (missed OR extra OR handoffs <> 0))::INTEGER AS forgiven,
        (NOT won AND (missed OR (failed AND NOT is_control)))::INTEGER AS missed,
        (NOT won AND extra)::INTEGER AS extra,
        CASE WHEN won THEN least(handoffs, 0) ELSE handoffs END AS more_handoffs,
        CASE WHEN won THEN least(-handoffs, 0) ELSE -handoffs END AS fewer_handoffs
    FROM attempts
),
means AS (
    SELECT unit, is_control, avg(COLUMNS(* EXCLUDE (unit, is_control)))
    FROM charged
    GROUP BY unit, is_control
)
SELECT
    units.* EXCLUDE (unit),
    own.unit IS NOT NULL AS is_compared,
    coalesce(1 - (1 - own.acted) * (1 - coalesce(control.acted, 0)), 0) AS acted,
    own.missed, own.extra, own.forgiven, own.failed,
    coalesce(own.unjudged, 0) AS unjudged,
    coalesce(control.missed, 0) AS control_missed,
    coalesce(control.extra, 0) AS control_extra,
    greatest(control.failed + control.unjudged, control_falls_short::INTEGER) AS control_unknown,
    greatest(-1, least(1, own.more_handoffs - coalesce(control.more_handoffs, 0))) AS more_handoffs,
    greatest(-1, least(1, own.fewer_handoffs - coalesce(control.fewer_handoffs, 0)))
        AS fewer_handoffs
FROM units
LEFT JOIN (FROM means WHERE NOT is_control) AS own ON own.unit = units.unit
LEFT JOIN (FROM means WHERE is_control) AS control ON control.unit = units.unit
ORDER BY began_s, units.unit
