"""Show each Prometheus a new series at zero first, since rate() cannot see a first value."""

import threading
import time
from collections.abc import Hashable, Mapping, Set
from typing import NamedTuple

from starlette.requests import Request

from shadowloop.collector.metrics.families import Series

_MOST_SCRAPERS = 16
_IN_TIME = 0.6  # of its timeout, which leaves the rest for writing the answer


class Scraper(NamedTuple):
    identity: Hashable
    asked_s: float
    timeout_s: float


def scraper_of(request: Request) -> Scraper | None:
    """Prometheus and its like send this header. Anything else is shown the counts as they are."""
    try:
        timeout_s = float(request.headers["x-prometheus-scrape-timeout-seconds"])
    except (KeyError, ValueError):
        return None
    identity = request.client and request.client.host, request.headers.get("user-agent")
    return Scraper(identity, time.monotonic(), timeout_s) if timeout_s > 0 else None


class Scrapers:
    def __init__(self) -> None:
        self._known: dict[Hashable, Set[Series]] = {}
        self._lock = threading.Lock()

    def shown_to(self, scraper: Scraper, counts: Mapping[Series, float]) -> Mapping[Series, float]:
        """To a new scraper all is as it stands: from zero, the past would look like a burst."""
        may_have_left = time.monotonic() - scraper.asked_s > _IN_TIME * scraper.timeout_s
        with self._lock:
            known = self._known.pop(scraper.identity, counts.keys())
            self._known[scraper.identity] = known if may_have_left else counts.keys()
            if len(self._known) > _MOST_SCRAPERS:
                del self._known[next(iter(self._known))]
        return {series: count if series in known else 0 for series, count in counts.items()}
