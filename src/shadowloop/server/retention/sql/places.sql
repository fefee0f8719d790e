SELECT places FROM stored.index SEMI JOIN leaving USING (revision) WHERE places IS NOT NULL
