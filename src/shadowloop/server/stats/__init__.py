"""Statistical methods, as pure functions under their textbook names.

`betting` has the gate's anytime-valid sequential test, `intervals` has confidence intervals for one
fixed sample, and `likelihood` has the two-sample test behind drift. The Bayesian bootstrap for a
replay's scores is in `scores.estimates`.
"""
