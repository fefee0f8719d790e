"""Deliver the last spans of a process that ends without running `atexit`."""

import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from typing import NoReturn

from shadowloop.sdk.boundary import guarded


def before_abrupt_exit(deliver: Callable[[], object]) -> None:
    """Cover `os._exit`, by which forked workers leave, and a pool's SIGTERM to its workers."""
    plain_exit = os._exit

    @functools.wraps(plain_exit)
    def exit_after_delivery(status: int) -> NoReturn:
        try:
            deliver()
        finally:
            plain_exit(status)

    def terminate_after_delivery(number: int, _frame: object) -> None:
        try:
            deliver()
        finally:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    @guarded
    def cover_sigterm() -> None:
        unhandled = signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        if unhandled and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, terminate_after_delivery)

    os._exit = exit_after_delivery
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=cover_sigterm)
    if multiprocessing.parent_process() is not None:
        cover_sigterm()
