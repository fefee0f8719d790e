"""Comparison of tool calls, arguments and prose, without a model."""
