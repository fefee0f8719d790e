-- `paired`, with what each pair is evidence of, and its review. No answer cannot be excused, and a
-- difference that the outcomes forgive needs no excuse.
CREATE TEMP MACRO weighed(evidence) AS TABLE
WITH by_evidence AS (
    SELECT
        unit, is_control, attempt, won, failed, reference_handoff, candidate_handoff,
        reference_run_id, candidate_run_id, step, kind, difference,
        -- Run mode compares only writes, so of the other calls it has the path and their number.
        mode = 'run' AND NOT same_path AS strays,
        evidence = 'replies' AND lacks_verdict AND NOT failed AS unjudged,
        CASE evidence
            WHEN 'writes' THEN wrote
            WHEN 'calls' THEN called OR (mode = 'run' AND reference_calls + candidate_calls > 0)
            ELSE reply_differs IS NOT NULL OR unjudged OR one_replied OR missed_write OR extra_write
                OR failed
        END AS acted,
        CASE evidence
            WHEN 'writes' THEN missed_write
            WHEN 'calls' THEN missed_call OR (strays AND candidate_calls <= reference_calls)
            ELSE reply_differs IS true OR one_replied OR missed_write OR extra_write
        END AS missed,
        CASE evidence
            WHEN 'writes' THEN extra_write
            WHEN 'calls' THEN extra_call OR (strays AND candidate_calls >= reference_calls)
            ELSE false
        END AS extra
    FROM paired
),
reviewable AS (
    SELECT *, (missed OR extra) AND NOT (failed OR won) AS can_be_reviewed FROM by_evidence
)
SELECT
    pair.*,
    review.verdict, review.is_blind,
    coalesce(review.verdict IN ('candidate', 'both_fine'), false) AS is_excused,
    can_be_reviewed AND review.verdict IS NULL AS awaits_review
FROM reviewable AS pair
LEFT JOIN stored.reviews AS review ON review.candidate_run_id = pair.candidate_run_id
    AND review.reference_run_id = pair.reference_run_id
    AND review.step IS NOT DISTINCT FROM pair.step
    AND review.difference = if(can_be_reviewed, pair.difference, NULL)
