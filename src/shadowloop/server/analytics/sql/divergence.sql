-- Returns the counts of each comparison of two versions. Pairs of one case are correlated, so it
-- also returns the sums of products by case that `clustered_interval` needs.
WITH by_case AS (
    SELECT
        agent, reference, candidate, mode, unit,
        digest(case_id) AS case_digest,
        count(*) AS case_pairs,
        bool_or(operators_side = 'reference') AS has_human_reference,
        count(*) FILTER (diverged) AS case_diverged,
        count(*) FILTER (kind = 'same') AS same,
        count(*) FILTER (kind = 'arguments') AS arguments,
        count(*) FILTER (kind = 'tool') AS tool,
        count(*) FILTER (kind = 'action') AS action,
        count(*) FILTER (kind = 'failed') AS failed,
        count(*) FILTER (kind = 'reply') AS reply,
        count(reply_differs) AS judged_replies,
        count(*) FILTER (reply_differs) AS differing_replies,
        count(*) FILTER (reply_differs IS NOT NULL AND judge_model IS NOT NULL) AS model_labelled,
        count(*) FILTER (
            reply_differs IS NULL AND list_has_any(limits, ['differing_replies', 'differing_prose'])
            AND kind <> 'failed'
        ) AS unknown_replies,
        count(*) FILTER (timing = 'premature') AS premature,
        count(*) FILTER (timing = 'deferred') AS deferred,
        count(*) FILTER (diverged AND differing_writes > 0) AS on_writes,
        sum((NOT same_path)::INTEGER) AS other_path,
        sum((reference_handoff <> candidate_handoff)::INTEGER) AS other_handoff
    FROM pairs
    GROUP BY ALL
)
SELECT
    agent, reference, candidate, mode, unit,
    reference = candidate AS is_control,
    coalesce(bool_or(has_human_reference), false) AS has_human_reference,
    count(*) AS cases,
    sum(case_pairs)::BIGINT AS pairs,
    sum(case_diverged)::BIGINT AS diverged,
    {
        same: sum(same)::BIGINT,
        arguments: sum(arguments)::BIGINT,
        tool: sum(tool)::BIGINT,
        action: sum(action)::BIGINT,
        failed: sum(failed)::BIGINT,
        reply: sum(reply)::BIGINT
    } AS kinds,
    sum(on_writes)::BIGINT AS diverged_on_writes,
    sum(other_path)::BIGINT AS other_path,
    sum(other_handoff)::BIGINT AS other_handoff,
    sum(premature)::BIGINT AS premature,
    sum(deferred)::BIGINT AS deferred,
    sum(judged_replies)::BIGINT AS judged_replies,
    sum(differing_replies)::BIGINT AS differing_replies,
    sum(model_labelled)::BIGINT AS model_labelled_replies,
    sum(unknown_replies)::BIGINT AS unknown_replies,
    [
        sum(case_diverged * case_diverged)::DOUBLE,
        sum(case_diverged * case_pairs)::DOUBLE,
        sum(case_pairs * case_pairs)::DOUBLE
    ] AS products
FROM by_case
GROUP BY agent, reference, candidate, mode, unit
ORDER BY agent, is_control, mode, unit, reference, candidate
