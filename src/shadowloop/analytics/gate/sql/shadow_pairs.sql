-- The candidate's comparisons, and the control's on the same steps. All of one side's shadows of a
-- conversation are one attempt.
CREATE TEMP TABLE paired AS
WITH sides AS (
    SELECT pair.*, candidate <> $candidate AS is_control
    FROM stored.comparisons AS pair
    JOIN (SELECT run_id, first_judged_step FROM recorded) ON run_id = mirrored_run_id
    WHERE agent = $agent
      AND coalesce(reference, 'unversioned') = $reference
      AND (
          (candidate = $candidate AND definition = $definition)
          OR (candidate = $mirrored AND definition = $control_definition)
      )
      -- A shadow is paired with the run that it mirrors and with its case's operator: take one.
      AND (reference_run_id = mirrored_run_id) = ($reference = $mirrored)
      -- Most steps are the same and no evidence. The first shows that their run was compared.
      AND (
          mode = 'run' OR diverged OR step = first_judged_step OR $evidence <> 'writes'
          OR reference_writes + candidate_writes > 0 OR reference_handoff OR candidate_handoff
          OR candidate_run_id IN (SELECT run_id FROM broken_assertions)
      )
),
on_own_steps AS (
    SELECT sides.*
    FROM sides
    ANTI JOIN (FROM taken_steps WHERE NOT is_judged) AS unjudged
        ON unjudged.run_id = sides.mirrored_run_id AND unjudged.step = sides.step
),
shadows AS (
    SELECT run_id, tool_calls AS candidate_calls FROM runs WHERE source = 'shadow' AND $evidence = 'calls'
),
calling AS (
    SELECT run_id, max(step) AS last_calling_step
    FROM tool_calls
    SEMI JOIN recorded USING (run_id)
    WHERE $evidence = 'replies'
    GROUP BY run_id
)
SELECT
    unit, is_control,
    reference_run_id, candidate_run_id, step, kind,
    CASE WHEN diverged OR NOT same_path OR reply_differs THEN md5(missed || extra) END AS difference,
    0 AS attempt,
    false AS won,
    -- In run mode a row covers all of a run's turns, so its difference may lie in one that the
    -- candidate was not judged on.
    kind = 'failed' OR (is_control AND mode = 'run' AND control_goes_further AND diverged)
        AS failed,
    mode, same_path, reply_differs, reference_handoff, candidate_handoff, candidate_calls,
    recorded.tool_calls AS reference_calls,
    reply_differs IS NULL AND CASE mode
        WHEN 'step' THEN len(tools) = 0
        ELSE recorded.status = 'ok' AND recorded.steps > coalesce(last_calling_step, 0)
    END AS lacks_verdict,
    mode = 'step' AND kind = 'action' AS one_replied,
    reference_writes + candidate_writes > 0 AS wrote,
    missed_writes > 0 AS missed_write,
    extra_writes > 0 AS extra_write,
    len(tools) > 0 AS called,
    missed <> '[]' AS missed_call,
    extra <> '[]' AS extra_call
FROM on_own_steps
JOIN recorded ON recorded.run_id = mirrored_run_id
LEFT JOIN shadows ON shadows.run_id = candidate_run_id
LEFT JOIN calling ON calling.run_id = mirrored_run_id
WHERE is_taken AND judged_steps > 0
