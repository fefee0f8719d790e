-- Digests of the words in the rows being removed.
SELECT DISTINCT md5(word) AS digest FROM words SEMI JOIN removed_traces USING (revision)
