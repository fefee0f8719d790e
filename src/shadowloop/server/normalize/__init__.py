"""Turning stored spans and transcripts into runs. Nothing here reads or writes the store.

A span passes through these modules, in this order:

1. `spans` decodes its fact into a `StoredSpan`.
2. `span_reader` finds the one of the `dialects` that recognises it, translates it to the GenAI
   conventions, and returns a `NormalizedSpan`.
3. `steps` assigns the spans of a trace to runs, while `duplicates` merges those that record the
   same call. It then builds each run's steps and tool calls.
4. `live_runs` drives the third stage, and returns the trace's `Run` records.

`transcripts` builds a `Run` from an imported chat instead.
"""
