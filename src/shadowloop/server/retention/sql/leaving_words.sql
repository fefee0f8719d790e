SELECT DISTINCT md5(word) AS digest FROM words SEMI JOIN leaving USING (revision)
