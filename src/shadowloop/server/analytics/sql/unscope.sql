-- Frees their memory for what follows.
DROP TABLE scope;
DROP TABLE divergences;
DROP TABLE operator_pairs;
