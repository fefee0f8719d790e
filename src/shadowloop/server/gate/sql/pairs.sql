-- Returns a candidate's summary row for each conversation, in the order in which they began. A
-- conversation has a stored row for each control that ran on it, and the current control's is
-- chosen.
WITH summaries AS NOT MATERIALIZED (
    SELECT *, control_definition IS DISTINCT FROM $control_definition AS lacks_current_control
    FROM stored.pair_summaries
    WHERE agent = $agent
      AND coalesce(candidate, 'unversioned') = $candidate
      AND coalesce(reference, 'unversioned') = $reference
      AND definition IS NOT DISTINCT FROM $definition
),
chosen AS (
    SELECT trial_id, first(control_definition ORDER BY lacks_current_control) AS control_definition
    FROM summaries
    GROUP BY trial_id
)
SELECT
    summaries.* EXCLUDE (revision, agent, reference, candidate, mode, definition, control_definition),
    len(tools) > 0 AS called,
    began_ns / 1e9 AS began_s,
    active_ns / 1e9 AS active_s,
    first_shadow_ns / 1e9 AS first_shadow_s,
    last_shadow_ns / 1e9 AS last_shadow_s,
    reviewed_ns / 1e9 AS reviewed_s,
    -- A random order for reviews, which does not depend on what was answered.
    (md5_number_upper(concat(trial_id, $candidate, $definition)) >> 12)::DOUBLE AS shuffled
FROM summaries
SEMI JOIN chosen
    ON chosen.trial_id = summaries.trial_id
    AND chosen.control_definition IS NOT DISTINCT FROM summaries.control_definition
ORDER BY began_ns, trial_id
