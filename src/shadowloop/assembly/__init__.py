"""Facts to runs, steps, findings and comparisons."""
