"""The errors that users see, and the wording of counts and lists in their messages."""

import importlib.util
from collections.abc import Sequence


class ShadowloopError(Exception):
    """A problem that the user can fix. The command line prints it without a traceback."""


class InputError(ShadowloopError):
    """A file, request, query or setting is not acceptable."""


class TooLarge(InputError):
    """An input is over a size limit, which the message names."""


class StoreError(ShadowloopError):
    """The store is missing, damaged, or held by another process."""


class DamageError(StoreError):
    """A file of the store is not as it was written."""


class ClusterError(ShadowloopError):
    """A Dask cluster cannot be reached, or would not give the answers that this process gives."""


def require_server(feature: str) -> None:
    """Raise `ShadowloopError`, saying what to install, if only the SDK's wheel is installed."""
    if importlib.util.find_spec("shadowloop.server") is None:
        raise ShadowloopError(
            f"{feature} needs the full shadowloop package, and only shadowloop-sdk is installed. "
            "Run `pip uninstall shadowloop-sdk`, and then `pip install .` in a clone of shadowloop."
        )


def counted(number: int, noun: str) -> str:
    """Return a number with its noun, as in "1 run" or "1,200 runs"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(names: Sequence[str]) -> str:
    """Return "a, b and c"."""
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else "".join(names)


def sentence(message: str) -> str:
    """Return an error's message with a capital letter and a full stop."""
    return message[:1].upper() + message[1:] + ("" if message.endswith((".", "?")) else ".")


def duration(seconds: float) -> str:
    """Return a rounded duration in words, as in "90 seconds" or "3 hours"."""
    for unit, length in (("day", 86_400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * length:
            return counted(round(seconds / length), unit)
    return counted(round(seconds), "second")
