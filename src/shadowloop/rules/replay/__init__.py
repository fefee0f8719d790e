"""What a trial of a replay is shown, and how it is graded."""
