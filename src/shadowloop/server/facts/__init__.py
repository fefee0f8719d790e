"""The records of the append-only log. Their JSON is part of the store's format.

`fact` defines `Fact`, the one record that the log stores. The other modules define what the body of
a fact can be, beside an OTLP span or log: an imported chat (`chats`), what an operator did
(`decisions`), whether a run succeeded (`feedback`), what a candidate or a judge answered
(`outcomes`), a person's review (`reviews`), and the progress of a replay (`replays`) of a benchmark
(`suites`).

Do not rename a field here: stored facts would no longer be read.
"""
