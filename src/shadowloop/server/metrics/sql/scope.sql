-- Each run with its labels: a name that is not `admitted` is counted under $other.
CREATE OR REPLACE TEMP TABLE scope AS
SELECT
    run_id, revision, source, complete, status, success, duration_s, steps, input_tokens,
    output_tokens, peak_context_tokens, cost_usd, received_at,
    coalesce(agents.name, $other) AS agent,
    if(epoch_us(received_at) > versions.since_us, versions.name, $other) AS version
FROM stored.runs AS runs
LEFT JOIN (FROM admitted WHERE kind = 'agent') AS agents
    ON agents.name = left(runs.agent, $max_length)
LEFT JOIN (FROM admitted WHERE kind = 'version') AS versions
    ON versions.agent = agents.name
    AND versions.name = left(coalesce(runs.version, 'unversioned'), $max_length)
WHERE $until_us IS NULL OR epoch_us(received_at) <= $until_us
