-- `members` from the runs that a caller chose, of any source. `given` has their ids and sides.
CREATE OR REPLACE TEMP TABLE members AS
SELECT digest((side, conversation_key)) AS unit, side, revision, run_id
FROM stored.runs
JOIN (SELECT DISTINCT * FROM given) USING (run_id);

SELECT DISTINCT unit, side FROM members ORDER BY unit
