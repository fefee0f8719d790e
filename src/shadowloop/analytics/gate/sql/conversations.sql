-- From `units` and `weighed`, a row for each conversation, in the order that they began.
-- A failed control says nothing about noise, so it counts as the same as the reference.
WITH attempts AS (
    SELECT
        unit, is_control,
        bool_or(won) AS won,
        bool_or(failed) AS failed,
        bool_or(unjudged) AS unjudged,
        bool_or(acted AND NOT (is_control AND failed)) AS acted,
        bool_or(missed AND NOT (is_control AND failed)) AS missed,
        bool_or(extra AND NOT (is_control AND failed)) AS extra,
        bool_or(missed AND NOT (is_control AND failed) AND NOT is_excused) AS may_have_missed,
        bool_or(extra AND NOT (is_control AND failed) AND NOT is_excused) AS may_have_added,
        bool_or(missed AND NOT (is_control AND failed) AND NOT (is_excused OR awaits_review))
            AS surely_missed,
        bool_or(extra AND NOT (is_control AND failed) AND NOT (is_excused OR awaits_review))
            AS surely_added,
        bool_or(CASE WHEN is_control AND failed THEN reference_handoff ELSE candidate_handoff END)
            ::INTEGER - bool_or(reference_handoff)::INTEGER AS handoffs
    FROM weighed($evidence)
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
        (NOT won AND (may_have_missed OR unjudged OR (failed AND NOT is_control)))::INTEGER
            AS missed_at_most,
        (NOT won AND (surely_missed OR (failed AND NOT is_control)))::INTEGER AS missed_at_least,
        (NOT won AND may_have_added)::INTEGER AS extra_at_most,
        (NOT won AND surely_added)::INTEGER AS extra_at_least,
        CASE WHEN won THEN least(handoffs, 0) ELSE handoffs END AS more_handoffs,
        CASE WHEN won THEN least(-handoffs, 0) ELSE -handoffs END AS fewer_handoffs
    FROM attempts
),
means AS (
    SELECT unit, is_control, avg(COLUMNS(* EXCLUDE (unit, is_control)))
    FROM charged
    GROUP BY unit, is_control
),
reviewed AS (
    SELECT
        unit,
        count(*) FILTER (NOT is_control) AS reviewable,
        count(verdict) FILTER (NOT is_control) AS reviewed,
        count(*) FILTER (is_excused AND NOT is_control) AS excused,
        count(*) FILTER (is_control) AS control_reviewable,
        count(verdict) FILTER (is_control) AS control_reviewed,
        count(*) FILTER (is_excused AND is_control) AS control_excused,
        count(*) FILTER (is_blind) AS reviewed_blind
    FROM weighed($evidence)
    WHERE can_be_reviewed
    GROUP BY unit
)
SELECT
    units.* EXCLUDE (unit),
    own.unit IS NOT NULL AS is_compared,
    coalesce(1 - (1 - own.acted) * (1 - coalesce(control.acted, 0)), 0) AS acted,
    own.missed, own.extra, own.forgiven, own.failed,
    coalesce(own.unjudged, 0) AS unjudged,
    coalesce(control.missed, 0) AS control_missed,
    coalesce(control.extra, 0) AS control_extra,
    own.missed_at_most, own.missed_at_least, own.extra_at_most, own.extra_at_least,
    coalesce(control.missed_at_most, 0) AS control_missed_at_most,
    coalesce(control.missed_at_least, 0) AS control_missed_at_least,
    coalesce(control.extra_at_most, 0) AS control_extra_at_most,
    coalesce(control.extra_at_least, 0) AS control_extra_at_least,
    reviewed.* EXCLUDE (unit),
    greatest(control.failed + control.unjudged, control_falls_short::INTEGER) AS control_unknown,
    greatest(-1, least(1, own.more_handoffs - coalesce(control.more_handoffs, 0))) AS more_handoffs,
    greatest(-1, least(1, own.fewer_handoffs - coalesce(control.fewer_handoffs, 0)))
        AS fewer_handoffs
FROM units
LEFT JOIN (FROM means WHERE NOT is_control) AS own ON own.unit = units.unit
LEFT JOIN (FROM means WHERE is_control) AS control ON control.unit = units.unit
LEFT JOIN reviewed ON reviewed.unit = units.unit
ORDER BY began_s, units.unit
