"""Drift detection: whether an agent's recent traffic differs from its baseline.

`query.read_drift` is the entry point. `schedule` chooses which conversations to compare, `samples`
holds what is measured of them, `comparison` tests each metric, and `wording` puts the shifts in
sentences.
"""
