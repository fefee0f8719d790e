SELECT count(*) AS total FROM matching
