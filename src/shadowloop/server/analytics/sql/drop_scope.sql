-- Drops the report's largest temporary tables, to free their memory for the loop figures.
DROP TABLE scope;
DROP TABLE divergences;
DROP TABLE operator_pairs;
