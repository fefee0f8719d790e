"""What users test their own agents with: a pytest fixture, and the recording behind it."""
