-- Each step that the candidate took up, with what came of it for the candidate and the control.
CREATE TEMP TABLE taken_steps AS
WITH control AS (
    SELECT run_id, step, result
    FROM shadow_steps
    WHERE agent = $agent AND candidate = $mirrored AND definition = $control_definition
)
SELECT
    run_id, step,
    epoch(own.started_at) AS started_s,
    own.result IN ('answered', 'failed') AS is_judged,
    own.result = 'left_out' AS is_left_out,
    control.result IS NOT NULL AS control_is_in,
    coalesce(control.result = 'answered', false) AS control_answered
FROM shadow_steps AS own
LEFT JOIN control USING (run_id, step)
WHERE agent = $agent AND candidate = $candidate AND definition = $definition
