"""What users would pick instead, each from PyPI in an environment of its own."""
