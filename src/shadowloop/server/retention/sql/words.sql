-- Every word that a query on the views could quote. An id or an address is one word.
CREATE TEMP MACRO words_in(text) AS
regexp_extract_all(lower(text), '[\pL\pN](?:[\pL\pN@._:+-]*[\pL\pN])?');

CREATE TEMP VIEW words AS
WITH texts AS (
    SELECT revision, concat_ws(' ', *COLUMNS(*)) AS text FROM stored.runs
    UNION ALL SELECT revision, concat_ws(' ', *COLUMNS(*)) FROM stored.steps
    UNION ALL SELECT revision, concat_ws(' ', *COLUMNS(*)) FROM stored.tool_calls
    UNION ALL SELECT revision, concat_ws(' ', *COLUMNS(*)) FROM stored.findings
    UNION ALL SELECT revision, concat_ws(' ', *COLUMNS(*)) FROM stored.shadow_steps
    UNION ALL SELECT revision, concat_ws(' ', *COLUMNS(*)) FROM stored.judged_runs
    UNION ALL SELECT revision, concat_ws(' ', *COLUMNS(*)) FROM stored.reviews
    UNION ALL SELECT revision, concat_ws(' ', *COLUMNS(*)) FROM stored.feedback
)
SELECT revision, unnest(words_in(text)) AS word FROM texts;
