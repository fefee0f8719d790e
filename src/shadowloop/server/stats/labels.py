"""What success labels can show, given that they may be few, late, or only for failures."""

_NEARLY_ALL = 0.9
USUAL_COVERAGE = 0.8
"""With less than this share of the usual labels, the others may still be on their way."""


def are_complaints(failed: float, labelled: float, conversations: float) -> bool:
    """Return whether only failures get a label, so that they must be counted among all.

    A few successes, such as corrections, do not change that.
    """
    return bool(0 < _NEARLY_ALL * labelled <= failed and labelled < _NEARLY_ALL * conversations)
