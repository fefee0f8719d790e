"""Deliver the last spans of a process that ends without running `atexit`."""

import functools
import multiprocessing
import os
from collections.abc import Callable
from typing import NoReturn


def before_abrupt_exit(deliver: Callable[[], object]) -> None:
    """Forked workers leave by `os._exit`."""
    plain_exit = os._exit

    @functools.wraps(plain_exit)
    def exit_after_delivery(status: int) -> NoReturn:
        try:
            deliver()
        finally:
            plain_exit(status)

    os._exit = exit_after_delivery


def is_pool_worker() -> bool:
    """A `multiprocessing.Pool` kills its workers as soon as it has their results.

    A signal handler would cover that, but would keep a worker that hangs in C code alive.
    """
    return "PoolWorker" in multiprocessing.current_process().name
