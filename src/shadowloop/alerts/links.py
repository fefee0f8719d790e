"""The page that lists the runs behind an alert."""

from datetime import UTC, datetime

from shadowloop.analytics.links import link


def runs(agent: str, since_s: float | None = None, **filters: str | None) -> str:
    """The start is a time, so that the link still shows those runs when it is opened next day."""
    since = datetime.fromtimestamp(max(since_s, 0), UTC) if since_s is not None else None
    start = since.strftime("%Y-%m-%dT%H:%MZ") if since else None
    return link("/runs", agent=agent, source="live", **filters, since=start)
