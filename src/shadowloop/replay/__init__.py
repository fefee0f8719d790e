"""Draw a suite from stored runs, and play it to candidates under faults and other stress."""
