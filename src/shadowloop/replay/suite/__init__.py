"""Draw a benchmark's cases from stored runs, and keep them as files."""
