"""How many examples Hypothesis tries."""

import os


def example_count(in_ci):
    """Return `in_ci` when CI=true, and a fifth of it elsewhere."""
    return in_ci if os.environ.get("CI") == "true" else max(in_ci // 5, 3)
