"""Read an on/off setting that may come as text, as it does from an environment variable."""

_ON = frozenset({"true", "1", "yes", "on"})
_OFF = frozenset({"false", "0", "no", "off"})


def read_switch(value: object) -> bool | None:
    """Return whether `value` means on or off, or None if it is not understood.

    The caller chooses the safe meaning of None.
    """
    word = str(value).strip().lower()
    return True if word in _ON else False if word in _OFF else None
