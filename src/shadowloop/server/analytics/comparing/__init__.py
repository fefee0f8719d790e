"""The comparison of two runs side by side, with their names or blind.

`pairing` loads the two runs, `alignment` lines up their entries, and `side_by_side` builds what the
pages show and records reviews.
"""
