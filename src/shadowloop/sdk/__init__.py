"""The code that runs in the agent's process.

`decorators`, `annotations`, `breaker` and `tool_guards` define the public API. `tracing` turns
calls into spans, `export` sends those, and `candidate` runs a run-mode candidate.
"""
