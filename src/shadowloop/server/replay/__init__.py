"""Playing a suite of recorded cases to candidates, under clean and stressed conditions."""
