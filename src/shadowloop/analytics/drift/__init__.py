"""Whether an agent's recent conversations differ from its baseline, and in what."""
