"""The drawing of an anonymised suite from recorded traffic. `drawing` is the entry point.

`traffic` samples the stored cases, and `cases` builds each with its criteria. `discovery` finds its
personal values, `anonymising` replaces them with `stand_ins`, and `files` writes the suite.
"""
