CREATE TEMP TABLE shaped AS
SELECT
    reference_run_id, candidate_run_id, step, shape, md5(shape::TEXT)[:12] AS pattern
FROM shapes
