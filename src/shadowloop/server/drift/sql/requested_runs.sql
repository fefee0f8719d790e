-- Creates `members` from the runs that a caller chose, of any source, and returns their
-- conversations. `requested_runs` has each run's id and its side of the comparison.
CREATE OR REPLACE TEMP TABLE members AS
SELECT digest((side, conversation_key)) AS conversation_hash, side, revision, run_id
FROM stored.runs
JOIN (SELECT DISTINCT * FROM requested_runs) USING (run_id);

SELECT DISTINCT conversation_hash, side FROM members ORDER BY conversation_hash
