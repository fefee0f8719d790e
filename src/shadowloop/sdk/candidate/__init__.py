"""The code that runs inside a run-mode candidate's process.

`worker` receives the turns of `protocol` and calls the entry. For each turn, a `ToolReplayer` in
`tool_replay` answers tool calls from the `recording` and applies the limits. `libraries`,
`outbound` and `propagation` patch the process so that no call escapes it. `service` and
`entry_source` let the user's own service start such workers.
"""
