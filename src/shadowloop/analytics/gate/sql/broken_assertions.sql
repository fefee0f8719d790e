-- A judge model reads only live runs, so its findings would count on one side alone.
CREATE TEMP VIEW broken_assertions AS
SELECT run_id, step, rule FROM findings WHERE is_assertion AND judge_model IS NULL
