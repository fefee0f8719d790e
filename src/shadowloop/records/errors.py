"""Errors whose text is written for the user: what was wrong, where, and what to do."""


class ShadowloopError(Exception):
    """Something that the user can mend. The command line prints it without a traceback."""


class InputError(ShadowloopError):
    """A file, request, query or setting is not acceptable."""


class TooLarge(InputError):
    """It is past a limit of size, which the text names."""


class StoreError(ShadowloopError):
    """The store is missing, damaged, or held by another process."""


class DamageError(StoreError):
    """A file of the store is not as it was written."""


class ClusterError(ShadowloopError):
    """A Dask cluster cannot be reached, or would not give the answers that this process gives."""
