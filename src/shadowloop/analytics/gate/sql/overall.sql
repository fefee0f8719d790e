SELECT
    count(*) AS conversations,
    max(last_shadow_s) AS last_shadow_s,
    EXISTS (FROM paired WHERE is_control) AS has_control,
    (
        SELECT count(DISTINCT run_id)
        FROM findings
        SEMI JOIN candidate_runs USING (run_id)
        WHERE list_contains($blocked_rules, rule)
    ) AS blocked_runs
FROM units
