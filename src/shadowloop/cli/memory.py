"""Settings for a process that is ours alone. The SDK and `sl.open` make none of them."""

import ctypes
import gc
import os
import platform
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # of glibc's mallopt


def keep_memory_low() -> None:
    """Left to themselves, Arrow and glibc keep for each thread what it has freed."""
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)
        # A request's buffers are then used again, where each would be mapped and zeroed anew.
        mallopt(_M_MMAP_THRESHOLD, 8 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 32 * 2**20)
    gc.set_threshold(50_000, 20, 20)  # assembly makes many records and hardly any cycles


def load_arrow_without_pandas() -> None:
    """Arrow looks for pandas once, at its first array. Loading it takes 30 MB and half a second."""
    import pyarrow

    sys.meta_path.insert(0, finder := _NoPandas())
    try:
        pyarrow.array([0])
    finally:
        sys.meta_path.remove(finder)


class _NoPandas:
    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)
