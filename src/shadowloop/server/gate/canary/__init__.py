"""The verdict on a canary: a version's live traffic, compared with the version before it.

1. `query` finds the two versions, and loads their conversations into a `traffic.CanaryTraffic`.
2. `comparison` matches them in time (`stats.matching`), and tests each limit.
3. `verdict` gives the result in words.

`gate.query` joins that result with the verdict on the candidate's shadows or trials.
"""
