-- The words of these alerts that are part of a word in the rows being removed, as in a text that was cut.
-- Short words, and those that the rules themselves spell out, say nothing of anybody.
WITH alert_words AS (
    SELECT unnest(words_in(text)) AS word FROM (SELECT unnest($texts::VARCHAR[]) AS text)
    EXCEPT SELECT unnest(words_in($rules::VARCHAR))
),
removed_text AS (
    SELECT string_agg(DISTINCT word, ' ') AS text FROM words SEMI JOIN removed_traces USING (revision)
)
SELECT md5(word) AS digest FROM alert_words, removed_text WHERE length(word) >= 4 AND contains(text, word)
