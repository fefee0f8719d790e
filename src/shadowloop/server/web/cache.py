"""On a large store, show a slow page as it last was, and make it anew in the background."""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from starlette.responses import HTMLResponse

from shadowloop.server.analytics.cache import TimeAllowance
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.web.pages import ago, clock

log = logging.getLogger(__name__)

LARGE_BYTES = 8 * 2**20  # of the tables, which is some 300,000 spans
_MAX_PAGES = 16
_OLDEST = timedelta(hours=1)
_SHARE_OF_TIME = 0.2

Make = Callable[[], HTMLResponse]


@dataclass(frozen=True)
class _Made:
    page: HTMLResponse
    at: datetime
    epoch: object  # it changes with each erasure, whose words a page may quote


class RecentPages:
    """Each new span outdates every figure, so on live traffic an exact cache would never be hit."""

    def __init__(self, warehouse: Warehouse) -> None:
        self._warehouse = warehouse
        self._pages: OrderedDict[Hashable, _Made] = OrderedDict()
        self._lock = threading.Lock()
        self._allowance = TimeAllowance(_SHARE_OF_TIME)
        self._worker = ThreadPoolExecutor(1, "pages")
        self._renewal: Future[None] | None = None

    def get(self, key: Hashable, make: Make) -> HTMLResponse:
        # An erasure under another configuration leaves rows owed, and the epoch as it was.
        if not is_large(self._warehouse) or not self._warehouse.includes({}):
            return make()
        epoch = self._warehouse.progress().epoch
        with self._lock:
            last = self._pages.get(key)
            if last and last.epoch == epoch and datetime.now(UTC) - last.at < _OLDEST:
                self._pages.move_to_end(key)
                is_idle = self._renewal is None or self._renewal.done()
                if is_idle and self._allowance.permits(time.monotonic()):
                    self._renewal = self._worker.submit(copy_context().run, self._renew, key, make)
                return _dated(last)
        return self._make(key, make)

    def _make(self, key: Hashable, make: Make) -> HTMLResponse:
        at, epoch = datetime.now(UTC), self._warehouse.progress().epoch
        page = make()
        with self._lock:
            self._pages[key] = _Made(page, at, epoch)
            if len(self._pages) > _MAX_PAGES:
                self._pages.popitem(last=False)
        return _copy(page, bytes(page.body))

    def _renew(self, key: Hashable, make: Make) -> None:
        """If it fails, the next visit makes the page itself, and shows why."""
        began_s = time.monotonic()
        try:
            self._make(key, make)
        except Exception as error:  # noqa: BLE001
            log.warning("a page could not be renewed: %s", error)
            with self._lock:
                self._pages.pop(key, None)
        self._allowance.spend(began_s, time.monotonic())


def is_large(warehouse: Warehouse) -> bool:
    try:
        sizes = [warehouse.store.backend.size(each.entry) for each in warehouse.segments.live()]
    except FileNotFoundError:  # it was compacted just now
        return is_large(warehouse)
    return sum(sizes) >= LARGE_BYTES


def _dated(made: _Made) -> HTMLResponse:
    note = (
        f'<main><p class="note">This is the page as of {clock(made.at)}, '
        f"{ago(made.at, datetime.now(UTC))}. The store is large, so a visit renews it in "
        "the background.</p>"
    )
    return _copy(made.page, bytes(made.page.body).replace(b"<main>", note.encode(), 1))


def _copy(page: HTMLResponse, body: bytes) -> HTMLResponse:
    """Middleware adds to the headers of the response that is sent."""
    headers = {name: value for name, value in page.headers.items() if name != "content-length"}
    return HTMLResponse(body, page.status_code, headers)
