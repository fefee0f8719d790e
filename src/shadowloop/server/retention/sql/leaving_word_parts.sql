-- The words of these alerts that are part of a word in the leaving rows, as in a text that was cut.
-- Short words, and those that the rules themselves spell out, say nothing of anybody.
WITH given AS (
    SELECT unnest(words_in(text)) AS word FROM (SELECT unnest($texts::VARCHAR[]) AS text)
    EXCEPT SELECT unnest(words_in($rules::VARCHAR))
),
leaving_text AS (
    SELECT string_agg(DISTINCT word, ' ') AS text FROM words SEMI JOIN leaving USING (revision)
)
SELECT md5(word) AS digest FROM given, leaving_text WHERE length(word) >= 4 AND contains(text, word)
