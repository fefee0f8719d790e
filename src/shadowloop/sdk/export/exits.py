"""Deliver the last spans of a process that ends without running `atexit`."""

import contextlib
import ctypes
import faulthandler
import functools
import os
import selectors
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NoReturn

from shadowloop.sdk.errors import never_raises

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_ALARM_S = 5


def before_abrupt_exit(deliver: Callable[[], object]) -> None:
    """Call `deliver` before `os._exit`, by which forked workers leave."""
    original_exit = os._exit

    @functools.wraps(original_exit)
    def exit_after_delivery(status: int) -> NoReturn:
        try:
            deliver()
        finally:
            original_exit(status)

    _replace(os, "_exit", exit_after_delivery)


def _replace(module: ModuleType, name: str, function: Callable[..., object]) -> None:
    function.__module__ = module.__name__  # This lets pickle still find it.
    setattr(module, name, function)


class SignalDelay:
    """Delays death by SIGTERM or SIGHUP until `deliver` has returned.

    A signal is caught only while `is_needed()`, and only if it would kill the process outright.
    At any other time, and wherever the application has a handler, nothing is changed.

    `signal.signal` cannot do this. It works only on the main thread, its handler waits for that
    thread to leave C code, and applications would find our handler and call or respect it. So
    the handler is `faulthandler`'s, which is written in C and which the `signal` module does not
    see. It writes to a pipe, and a thread then delivers and sends the signal again.

    That thread needs the GIL. In case C code never releases it, `faulthandler` goes on to call
    the handler before its own, which we set to libc's `alarm`. SIGALRM then ends the process
    after as many seconds as the signal's number.
    """

    def __init__(self, is_needed: Callable[[], bool], deliver: Callable[[], object]) -> None:
        self._is_needed = is_needed
        self._deliver = deliver
        self._is_installed = False
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._is_catching = False
        self._handlers: dict[int, int | None] = {}  # These are the addresses of our C handlers.
        self._pipes: dict[int, tuple[int, int]] = {}
        self._is_dying = False

    @never_raises
    def install(self) -> None:
        """Hook into the process. Call it once."""
        if not hasattr(faulthandler, "register"):  # Windows lacks it.
            return
        address, number = ctypes.c_void_p, ctypes.c_int
        self._get_handler = ctypes.PYFUNCTYPE(address, number)(("PyOS_getsig", ctypes.pythonapi))
        self._set_handler = ctypes.PYFUNCTYPE(address, number, address)(
            ("PyOS_setsig", ctypes.pythonapi)
        )
        self._alarm = ctypes.cast(ctypes.CDLL(None).alarm, address)
        # A child that inherited our handler would report its own signal to the parent.
        os.register_at_fork(
            before=self._pause, after_in_parent=self._resume, after_in_child=self._after_fork
        )
        self._wrap_signal_functions()
        self._is_installed = True

    @never_raises
    def update(self) -> None:
        """Start or stop catching the signals, as `is_needed` now says."""
        with self._lock:
            if self._is_installed and not self._is_dying and self._is_needed() != self._is_catching:
                self._release() if self._is_catching else self._catch()

    def wait_if_dying(self) -> None:
        """Hold the calling thread once a signal has come, since its process should be dead."""
        if self._is_dying and not threading.current_thread().name.startswith("shadowloop"):
            time.sleep(_ALARM_S)

    @never_raises
    def finish(self) -> None:
        """Die of a signal that was caught, so that a normal exit does not get in before it."""
        with self._lock:
            if caught := self._caught(timeout_s=0):
                self._die(caught)

    def _catch(self) -> None:
        self._is_catching = True
        if os.getpid() == 1:  # The kernel gives process 1 no signal that it does not handle.
            return
        for number in filter(self._is_fatal, _SIGNALS):
            if not self._pipes:
                self._start_watching()
            self._set_handler(number, self._alarm)
            self._original_register(number, self._pipes[number][1], all_threads=False, chain=True)
            self._handlers[number] = self._get_handler(number)

    def _release(self) -> None:
        self._is_catching = False
        while self._handlers:
            number, installed = self._handlers.popitem()
            current = self._get_handler(number)
            self._original_unregister(number)
            # C code may have set a handler of its own meanwhile, which `unregister` has removed.
            self._set_handler(number, None if current == installed else current)

    def _is_fatal(self, number: int) -> bool:
        """Return whether the signal has its default action, but for our own handler."""
        return self._get_handler(number) in (None, self._handlers.get(number))

    def _start_watching(self) -> None:
        self._pipes = {number: os.pipe() for number in _SIGNALS}
        for _, writer in self._pipes.values():
            os.set_blocking(writer, False)  # A signal handler must not wait for a full pipe.
        try:
            threading.Thread(target=self._watch, name="shadowloop-signals", daemon=True).start()
        except RuntimeError:
            self._close_pipes()
            raise

    @never_raises
    def _watch(self) -> None:
        if number := self._caught(timeout_s=None):
            self._is_dying = True
            signal.alarm(_ALARM_S)
            try:
                self._deliver()
            finally:
                self._die(number)

    def _caught(self, timeout_s: float | None) -> int | None:
        """Return the signal that has come. Its pipe is left readable, for other callers."""
        if not self._pipes:
            return None
        with selectors.DefaultSelector() as selector:
            for number, (reader, _) in self._pipes.items():
                selector.register(reader, selectors.EVENT_READ, number)
            return next((key.data for key, _ in selector.select(timeout_s)), None)

    def _die(self, number: int) -> NoReturn:
        # A handler that is still running sets itself again as it returns, so once may not do.
        while True:
            self._set_handler(number, None)
            self._original_kill(os.getpid(), number)
            time.sleep(0.01)

    def _pause(self) -> None:
        self._lock.acquire()
        self._release()

    def _resume(self) -> None:
        self.update()
        self._lock.release()

    def _after_fork(self) -> None:
        self._close_pipes()
        self._reset()

    def _close_pipes(self) -> None:
        while self._pipes:
            for end in self._pipes.popitem()[1]:
                with contextlib.suppress(OSError):
                    os.close(end)

    def _wrap_signal_functions(self) -> None:
        """Step aside when the application sets a handler, and deliver before it kills itself.

        A handler often ends by restoring the default action and sending the signal again, as
        uvicorn's does. That call must not return, so the delivery is made inside it.
        """
        original_raise = signal.raise_signal
        self._original_register, self._original_unregister = (
            faulthandler.register,
            faulthandler.unregister,
        )
        original_kill = self._original_kill = os.kill

        @functools.wraps(original_raise)
        def raise_signal(number: Any, /) -> None:
            with self._sending(os.getpid(), number):
                original_raise(number)

        @functools.wraps(original_kill)
        def kill(pid: Any, number: Any, /) -> None:
            with self._sending(pid, number):
                original_kill(pid, number)

        _replace(signal, "signal", self._with_catching_paused(signal.signal))
        _replace(faulthandler, "register", self._with_catching_paused(faulthandler.register))
        _replace(faulthandler, "unregister", self._with_catching_paused(faulthandler.unregister))
        _replace(signal, "raise_signal", raise_signal)
        _replace(os, "kill", kill)

    def _with_catching_paused(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function that changes a signal's handler, so that it never finds ours."""

        @functools.wraps(original)
        def change_handler(*args: Any, **kwargs: Any) -> Any:
            if args and args[0] not in _SIGNALS:
                return original(*args, **kwargs)
            self._pause()
            try:
                return original(*args, **kwargs)
            finally:
                self._resume()

        return change_handler

    @contextlib.contextmanager
    def _sending(self, pid: int, number: int) -> Iterator[None]:
        """Deliver, and stop catching, if the block sends a signal that will kill this process."""
        is_own = pid == os.getpid() != 1 and number in _SIGNALS
        is_blocked = is_own and number in signal.pthread_sigmask(signal.SIG_BLOCK, ())
        if not is_own or is_blocked or not self._is_fatal(number):
            yield
            return
        self._is_dying = True
        try:
            self._deliver()
            with self._lock:
                self._release()
                yield
        finally:
            self._is_dying = False
