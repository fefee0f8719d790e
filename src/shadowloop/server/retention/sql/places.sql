-- Where the facts of the traces being removed are stored.
SELECT places FROM stored.index SEMI JOIN removed_traces USING (revision) WHERE places IS NOT NULL
