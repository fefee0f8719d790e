-- The views that users query. docs/views.md describes their columns.
CREATE VIEW runs AS SELECT * EXCLUDE (revision) FROM stored.runs;
CREATE VIEW steps AS SELECT * EXCLUDE (revision) FROM stored.steps;
CREATE VIEW tool_calls AS SELECT * EXCLUDE (revision) FROM stored.tool_calls;
CREATE VIEW comparisons AS SELECT * EXCLUDE (revision) FROM stored.comparisons;
CREATE VIEW findings AS SELECT * EXCLUDE (revision) FROM stored.findings;
CREATE VIEW shadow_steps AS SELECT * EXCLUDE (revision) FROM stored.shadow_steps;
