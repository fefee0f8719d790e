"""A cache that shows a slow page as it last was, and renders it again in the background."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from starlette.responses import HTMLResponse

from shadowloop.server.analytics.cache import QueryCache
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.web.pages import ago, format_time

LARGE_BYTES = 8 * 2**20
"""The size of the tables from which pages are cached. That is some 300,000 spans."""

_MAX_AGE = timedelta(hours=1)

RenderPage = Callable[[], HTMLResponse]


@dataclass(frozen=True)
class _CachedPage:
    at: datetime
    epoch: object
    """This changes with each erasure, whose words the page may quote."""
    page: HTMLResponse


_PAGES = QueryCache[_CachedPage](max_entries=16)


def cached_page(warehouse: Warehouse, key: Hashable, render: RenderPage) -> HTMLResponse:
    """Return a large store's page as it last was, with a notice of its age, or else render it now.

    Each new span outdates every figure, so on live traffic an exact cache would never be hit.
    """
    # An erasure under another configuration may be unfinished, with the epoch unchanged.
    if not is_large(warehouse) or not warehouse.includes({}):
        return render()
    now, epoch = datetime.now(UTC), warehouse.progress().epoch
    cached = _PAGES.get_recent(
        warehouse,
        key,
        lambda: _CachedPage(now, epoch, render()),
        lambda last: last.epoch == epoch and now - last.at < _MAX_AGE,
    )
    return _with_age_notice(cached) if cached.at < now else _copy(cached.page, cached.page.body)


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


def _copy(page: HTMLResponse, body: bytes | memoryview) -> HTMLResponse:
    """Return a copy of `page` with this body, since middleware changes the headers it sends."""
    headers = {name: value for name, value in page.headers.items() if name != "content-length"}
    return HTMLResponse(body, page.status_code, headers)
