"""Turns the calls of a run in progress into OpenTelemetry spans.

`spans.BaseSpan` is an operation in progress. `run`, `model_call` and `tool_call` define its three
kinds, and `decorators.wrap` begins and ends them. `interceptor` is where a shadow or a test takes
over a tool call. The other modules copy requests and values, and follow streams and threads.
"""
