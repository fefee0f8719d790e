-- Returns five examples of each comparison, the worst first: those that differ in the most writes.
-- Each pattern of tools gives one example before any gives a second.
WITH by_pattern AS (
    SELECT
        agent, reference, candidate, unit, kind,
        min({
            negated_writes: -differing_writes,
            candidate_run_id: candidate_run_id,
            step: step,
            reference_run_id: reference_run_id,
            error: error
        }, 5) AS firsts
    FROM divergences
    GROUP BY agent, reference, candidate, unit, kind, tools_digest
),
ranked AS (
    SELECT *, unnest(firsts, recursive := true), generate_subscripts(firsts, 1) AS rank_in_pattern
    FROM by_pattern
),
chosen AS (
    SELECT
        reference_run_id, candidate_run_id, step, error,
        row_number() OVER (
            PARTITION BY agent, reference, candidate, unit
            ORDER BY rank_in_pattern, kind = 'failed' OR negated_writes = 0, negated_writes, candidate_run_id, step,
                reference_run_id
        ) AS rank
    FROM ranked
    QUALIFY rank <= 5
),
worst AS MATERIALIZED (
    SELECT
        agent, reference, candidate, mode, unit, rank, case_id, pairs.step, turn, kind, missed,
        extra, error, timing, parts_at_step, reference_run_id, candidate_run_id, definition
    FROM pairs
    JOIN chosen USING (reference_run_id, candidate_run_id)
    WHERE pairs.step IS NOT DISTINCT FROM chosen.step
),
replies AS MATERIALIZED (
    SELECT run_id, candidate, definition, step, reply
    FROM shadow_steps
    SEMI JOIN worst ON run_id = reference_run_id
)
SELECT
    worst.* EXCLUDE (definition),
    arg_min(reply, replies.step) AS reply  -- in run mode, the first after they part
FROM worst
LEFT JOIN replies ON replies.run_id = reference_run_id
    AND replies.candidate = worst.candidate
    AND replies.definition = worst.definition
    AND if(unit = 'step', replies.step = worst.step, replies.step >= parts_at_step)
GROUP BY ALL
ORDER BY worst.agent, rank, reference, worst.candidate, unit
