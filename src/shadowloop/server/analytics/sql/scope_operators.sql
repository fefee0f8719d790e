-- Creates `operator_pairs`: the pairs of an operator and an agent, with columns named for those
-- two, whichever is the reference.
CREATE TEMP TABLE operator_pairs AS
SELECT
    row_number() OVER () AS pair_id,
    agent, reference, candidate, mode, unit, case_id, step, kind,
    if(operators_side = 'reference', reference_run_id, candidate_run_id) AS operator_run_id,
    if(operators_side = 'reference', candidate_run_id, reference_run_id) AS agent_run_id,
    if(operators_side = 'reference', missed, extra)::JSON->>'$[*].tool' AS only_operator,
    if(operators_side = 'reference', extra, missed)::JSON->>'$[*].tool' AS only_agent,
    -- In run mode a handoff is not among the calls compared.
    mode = 'run' AND if(operators_side = 'reference', reference_handoff, candidate_handoff)
        AS operator_handoff,
    mode = 'run' AND if(operators_side = 'reference', candidate_handoff, reference_handoff)
        AS agent_handoff,
    if(operators_side = 'reference', candidate, reference) AS version
FROM pairs
WHERE operators_side IS NOT NULL
