"""Playing a suite's cases to candidates."""
