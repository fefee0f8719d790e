CREATE TEMP TABLE cohorts AS SELECT DISTINCT cohort, agent, version, source, mode FROM scope
