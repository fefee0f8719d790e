"""Loop analytics: how success, cost and context change with a task's length.

`query` is the entry point, `slices` computes the figures of one slice of the traffic, and `figures`
defines the result.
"""
