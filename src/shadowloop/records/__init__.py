"""Runs, steps, messages and configuration: plain data, no I/O."""
