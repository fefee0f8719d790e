"""What users test their own agents with: pytest fixtures, to record them and to inject faults."""
