"""A cache that shows a slow page as it last was, and renders it again in the background."""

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
from shadowloop.server.web.pages import ago, format_time

log = logging.getLogger(__name__)

LARGE_BYTES = 8 * 2**20
"""The size of the tables from which pages are cached. That is some 300,000 spans."""

_MAX_PAGES = 16
_MAX_AGE = timedelta(hours=1)
_SHARE_OF_TIME = 0.2

RenderPage = Callable[[], HTMLResponse]


@dataclass(frozen=True)
class _CachedPage:
    page: HTMLResponse
    at: datetime
    epoch: object
    """This changes with each erasure, whose words the page may quote."""


class PageCache:
    """The slow pages of a large store, served stale while they are refreshed.

    Each new span outdates every figure, so on live traffic an exact cache would never be hit.
    """

    def __init__(self, warehouse: Warehouse) -> None:
        self._warehouse = warehouse
        self._pages: OrderedDict[Hashable, _CachedPage] = OrderedDict()
        self._lock = threading.Lock()
        self._allowance = TimeAllowance(_SHARE_OF_TIME)
        self._worker = ThreadPoolExecutor(1, "pages")
        self._refreshing: Future[None] | None = None

    def get(self, key: Hashable, render: RenderPage) -> HTMLResponse:
        """Return the cached page with a notice of its age, or else render it now."""
        # An erasure under another configuration may be unfinished, with the epoch unchanged.
        if not is_large(self._warehouse) or not self._warehouse.includes({}):
            return render()
        epoch = self._warehouse.progress().epoch
        with self._lock:
            last = self._pages.get(key)
            if last and last.epoch == epoch and datetime.now(UTC) - last.at < _MAX_AGE:
                self._pages.move_to_end(key)
                is_idle = self._refreshing is None or self._refreshing.done()
                if is_idle and self._allowance.permits(time.monotonic()):
                    self._refreshing = self._worker.submit(
                        copy_context().run, self._refresh, key, render
                    )
                return _with_age_notice(last)
        return self._render(key, render)

    def _render(self, key: Hashable, render: RenderPage) -> HTMLResponse:
        at, epoch = datetime.now(UTC), self._warehouse.progress().epoch
        page = render()
        with self._lock:
            self._pages[key] = _CachedPage(page, at, epoch)
            if len(self._pages) > _MAX_PAGES:
                self._pages.popitem(last=False)
        return _copy(page, bytes(page.body))

    def _refresh(self, key: Hashable, render: RenderPage) -> None:
        """Render a page again.

        If that fails, the next visit renders it itself and shows the error.
        """
        began_s = time.monotonic()
        try:
            self._render(key, render)
        except Exception as error:  # noqa: BLE001
            log.warning("a page could not be renewed: %s", error)
            with self._lock:
                self._pages.pop(key, None)
        self._allowance.spend(began_s, time.monotonic())


def is_large(warehouse: Warehouse) -> bool:
    """Return whether the store is large enough for its pages to be slow."""
    try:
        sizes = [
            warehouse.store.backend.size(segment.entry) for segment in warehouse.segments.live()
        ]
    except FileNotFoundError:  # It was compacted just now.
        return is_large(warehouse)
    return sum(sizes) >= LARGE_BYTES


def _with_age_notice(cached: _CachedPage) -> HTMLResponse:
    note = (
        f'<main><p class="note">This is the page as of {format_time(cached.at)}, '
        f"{ago(cached.at, datetime.now(UTC))}. The store is large, so a visit renews it in "
        "the background.</p>"
    )
    return _copy(cached.page, bytes(cached.page.body).replace(b"<main>", note.encode(), 1))


def _copy(page: HTMLResponse, body: bytes) -> HTMLResponse:
    """Return a copy of `page` with this body, since middleware changes the headers it sends."""
    headers = {name: value for name, value in page.headers.items() if name != "content-length"}
    return HTMLResponse(body, page.status_code, headers)
