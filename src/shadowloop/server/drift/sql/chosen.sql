-- The runs of the conversations in `wanted`, and their steps. Joining on the revision lets whole
-- row groups go unread.
CREATE OR REPLACE TEMP TABLE chosen AS
SELECT
    place, runs.revision, runs.run_id, status, steps, duration_s, cost_usd, input_length, labels
FROM members
JOIN wanted USING (unit)
JOIN stored.runs USING (revision, run_id);

CREATE OR REPLACE TEMP TABLE chosen_steps AS
SELECT place, context_tokens, model_s, finish_reason, error IS NOT NULL AS failed
FROM stored.steps
JOIN chosen USING (revision, run_id);
