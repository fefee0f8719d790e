"""What runs inside a run-mode candidate's process."""
