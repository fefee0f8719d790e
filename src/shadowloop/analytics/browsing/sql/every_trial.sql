SELECT * FROM planned ORDER BY candidate, condition, case_id NULLS LAST, trial, run_id;
