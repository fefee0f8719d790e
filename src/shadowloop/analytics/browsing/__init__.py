"""Find runs, read one, and sum up each agent: what the pages show."""
