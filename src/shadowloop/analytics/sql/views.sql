-- The views that users query. docs/views.md describes their columns.
CREATE VIEW runs AS SELECT * EXCLUDE (revision) FROM stored.runs;
CREATE VIEW steps AS SELECT * EXCLUDE (revision) FROM stored.steps;
CREATE VIEW tool_calls AS SELECT * EXCLUDE (revision) FROM stored.tool_calls;
CREATE VIEW comparisons AS SELECT * EXCLUDE (revision) FROM stored.comparisons;
CREATE VIEW findings AS SELECT * EXCLUDE (revision) FROM stored.findings;
CREATE VIEW judged_runs AS SELECT * EXCLUDE (revision) FROM stored.judged_runs WHERE result IS NOT NULL;
CREATE VIEW shadow_steps AS SELECT * EXCLUDE (revision) FROM stored.shadow_steps;
CREATE VIEW replays AS SELECT * EXCLUDE (revision) FROM stored.replays;
CREATE VIEW replay_trials AS
SELECT replay_id, trial.* EXCLUDE (revision, criteria)
FROM stored.replay_members
JOIN stored.replay_trials AS trial USING (run_id);
CREATE VIEW replay_turns AS SELECT * EXCLUDE (revision) FROM stored.replay_turns;
CREATE VIEW reviews AS
SELECT
    agent, reference, candidate, definition, mode, case_id,
    review.reference_run_id, review.candidate_run_id, review.step,
    verdict, note, is_blind, reviewed_at,
    difference <> md5(missed || extra) AS has_lapsed
FROM stored.reviews AS review
JOIN stored.comparisons AS pair ON pair.reference_run_id = review.reference_run_id
    AND pair.candidate_run_id = review.candidate_run_id
    AND pair.step IS NOT DISTINCT FROM review.step;
