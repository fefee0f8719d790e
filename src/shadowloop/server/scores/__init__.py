"""The scores of a replay: how well each candidate did on a suite, with intervals.

`query` loads the trials, `measures` defines each score, `estimates` gives the intervals, and
`scoring` builds the `Scoreboard` that `scoreboard` defines.
"""
