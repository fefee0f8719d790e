-- The words of these texts that the erased rows held.
WITH alert_words AS (
    SELECT text, unnest(words_in(text)) AS word FROM (SELECT unnest($texts::VARCHAR[]) AS text)
)
SELECT DISTINCT text, word
FROM alert_words
SEMI JOIN (SELECT unnest($digests::VARCHAR[]) AS digest) ON digest = md5(word)
