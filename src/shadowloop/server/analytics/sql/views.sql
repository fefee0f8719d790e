-- The views that users query, as docs/reference/views.md describes them.
-- Their columns are a promise: a column that is added to a table is private until it is named here.
CREATE VIEW runs AS
SELECT
    run_id, trace_id, parent_run_id, agent, version, source, mode, case_id, trial, conversation_id,
    started_at, duration_s, complete, status, success, steps, tool_calls, input_tokens,
    output_tokens, peak_context_tokens, cost_usd, ended_at, received_at, labels, mirrored_run_id,
    definition, input_length
FROM stored.runs;

CREATE VIEW steps AS
SELECT
    run_id, step, turn, model, duration_s, context_tokens, output_tokens, tokens_estimated,
    finish_reason, model_s, first_chunk_s, cached_tokens, reasoning_tokens, cost_usd, error, node,
    window_tokens
FROM stored.steps;

CREATE VIEW tool_calls AS
SELECT
    run_id, step, tool, arguments, result, failed, effect, duration_s, position, executed,
    result_tokens, answer, fault
FROM stored.tool_calls;

CREATE VIEW comparisons AS
SELECT
    agent, reference, candidate, mode, case_id, reference_run_id, candidate_run_id, step, kind,
    diverged, turn, tools, differing_tools, missed, extra, differing_writes, same_path,
    reference_handoff, candidate_handoff, definition, reference_writes, candidate_writes,
    missed_writes, extra_writes, parts_at_step, timing, reply_differs, judge_model, judge_reason,
    unknown_arguments
FROM stored.comparisons;

CREATE VIEW findings AS
SELECT
    run_id, step, rule, detail, is_warning, is_assertion, evidence, judge_model
FROM stored.findings;

CREATE VIEW judged_runs AS
SELECT
    run_id, result, reason, judge_model, is_abridged, judged_at
FROM stored.judged_runs
WHERE result IS NOT NULL;

CREATE VIEW shadow_steps AS
SELECT
    agent, candidate, definition, run_id, step, result, reason, reply, started_at, masked, mode,
    left_out
FROM stored.shadow_steps;

CREATE VIEW replays AS
SELECT
    replay_id, agent, suite, seed, started_at
FROM stored.replays;

CREATE VIEW replay_turns AS
SELECT
    run_id, turn, steps_before, first_step, is_probe, correct, duration_s, error, faults, outcome
FROM stored.replay_turns;

CREATE VIEW replay_trials AS
SELECT
    replay_id,
    run_id, agent, candidate, definition, case_id, split, kind, condition, level, trial, finished,
    passed, completed, failures, faults, outcome, improvised_reads, turns, duration_s, cost_usd,
    charged_usd
FROM (SELECT replay_id, run_id FROM stored.replay_members)
JOIN stored.replay_trials USING (run_id);

CREATE VIEW feedback AS
SELECT
    agent, run_id, conversation_id, case_id, success, comment, given_at, run_ids, is_replaced
FROM stored.feedback;

CREATE VIEW reviews AS
SELECT
    agent, reference, candidate, definition, mode, case_id,
    review.reference_run_id, review.candidate_run_id, review.step,
    verdict, note, is_blind, reviewed_at,
    difference <> digest AS has_lapsed, reviewer
FROM stored.reviews AS review
JOIN stored.comparisons AS pair ON pair.reference_run_id = review.reference_run_id
    AND pair.candidate_run_id = review.candidate_run_id
    AND pair.step IS NOT DISTINCT FROM review.step;
