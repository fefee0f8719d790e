-- Which of these words the remaining rows still hold.
SELECT DISTINCT word FROM words SEMI JOIN (SELECT unnest($words::VARCHAR[]) AS word) USING (word)
