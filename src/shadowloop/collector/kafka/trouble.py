"""A lasting fault is logged when it begins, once a minute after that, and when it ends."""

import logging
import threading
import time

log = logging.getLogger(__name__)

_AGAIN_S = 60


class Trouble:
    def __init__(self) -> None:
        self._said: dict[str, float] = {}
        self._lock = threading.Lock()

    def note(self, fault: str) -> None:
        now = time.monotonic()
        with self._lock:
            self._said = {each: at for each, at in self._said.items() if now - at < _AGAIN_S}
            if fault not in self._said:
                self._said[fault] = now
                log.error("%s", fault)

    def over(self, news: str) -> None:
        with self._lock:
            if self._said:
                self._said = {}
                log.info("%s", news)
