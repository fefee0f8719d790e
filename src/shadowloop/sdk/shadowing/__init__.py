"""The candidate's side of run mode. It is loaded only where a turn is played."""
