-- Returns the broken assertions by version and rule. A judge's findings are a share of the runs
-- that it judged.
WITH sizes AS (
    SELECT
        agent, version, source, mode,
        count(*) AS all_runs,
        count(*) FILTER (run_id IN (SELECT run_id FROM judged_runs WHERE result IN ('passed', 'broken')))
            AS judged
    FROM scope
    GROUP BY ALL
),
broken AS (
    SELECT
        agent, version, source, mode, rule, judge_model,
        count(*) AS findings,
        count(DISTINCT run_id) AS runs,
        count(DISTINCT run_id) FILTER (success IS NOT NULL) AS labelled_runs,
        count(DISTINCT run_id) FILTER (success) AS successful,
        -- A run that failed shows best what the rule is for.
        first({detail: detail, run_id: run_id, step: step} ORDER BY success, run_id, step, detail)
            AS best_example
    FROM scoped_findings
    WHERE is_assertion
    GROUP BY ALL
)
SELECT
    broken.* EXCLUDE (best_example),
    CASE WHEN judge_model IS NULL THEN all_runs ELSE greatest(judged, runs) END AS version_runs,
    runs / version_runs AS share_of_runs,
    best_example.detail AS example,
    best_example.run_id AS example_run_id,
    best_example.step AS example_step
FROM broken
JOIN sizes ON (broken.agent, broken.version, broken.source) = (sizes.agent, sizes.version, sizes.source)
    AND broken.mode IS NOT DISTINCT FROM sizes.mode
ORDER BY broken.agent, runs DESC, broken.version, broken.source, broken.mode, rule, judge_model
