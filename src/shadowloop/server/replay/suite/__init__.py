"""The drawing of an anonymised suite from recorded traffic. `drawing` is the entry point.

`traffic` samples the stored cases, and `cases` builds each with its criteria. `anonymising`
replaces the personal values that `rules.masking` finds with `stand_ins`. `files` writes the suite.
"""
