"""Mirroring recorded runs to candidates, and judging what they answer.

An `Experiment` pairs an agent with a candidate. Its `ShadowWorker` finds the pending steps and
has a `Mirror` ask the candidate about each. `scheduler` drives the workers in `serve`, and
`backfill` drives them for the `shadow` command, in the order that `plan` gives.
"""
