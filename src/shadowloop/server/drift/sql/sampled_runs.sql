-- Creates `sampled_runs` and `sampled_steps` for the conversations in `sampled_conversations`.
-- Joining on the revision lets whole row groups go unread.
CREATE OR REPLACE TEMP TABLE sampled_runs AS
SELECT
    sample_row, runs.revision, runs.run_id, status, steps, duration_s, cost_usd, input_length, labels,
    success, marks, reply_length
FROM members
JOIN sampled_conversations USING (conversation_hash)
JOIN stored.runs USING (revision, run_id);

CREATE OR REPLACE TEMP TABLE sampled_steps AS
SELECT sample_row, context_tokens, model_s, finish_reason, error IS NOT NULL AS failed
FROM stored.steps
JOIN sampled_runs USING (revision, run_id);
