"""The pages that show the runs behind an alert."""

from datetime import UTC, datetime
from urllib.parse import quote, urlencode


def page(path: str, **query: str | None) -> str:
    given = {name: value for name, value in query.items() if value is not None}
    return f"{path}?{urlencode(given)}" if given else path


def runs(agent: str, since_s: float | None = None, **filters: str | None) -> str:
    """The start is a time, so that the link still shows those runs when it is opened next day."""
    since = datetime.fromtimestamp(max(since_s, 0), UTC) if since_s is not None else None
    start = since.strftime("%Y-%m-%dT%H:%MZ") if since else None
    return page("/runs", agent=agent, source="live", **filters, since=start)


def run(run_id: str) -> str:
    return f"/runs/{quote(run_id, safe='')}"
