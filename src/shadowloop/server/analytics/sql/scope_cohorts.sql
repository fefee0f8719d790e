-- Creates `cohorts`, which maps each cohort's digest back to its agent, version, source and mode.
CREATE TEMP TABLE cohorts AS SELECT DISTINCT cohort, agent, version, source, mode FROM scope
