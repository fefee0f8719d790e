"""Addresses of pages. Names go in the query, since they may hold any character."""

from urllib.parse import quote, urlencode


def link(path: str, /, **query: object) -> str:
    """`link("/runs", agent="a", label=["k=v"])`. None is left out, and a list is repeated."""
    pairs = [
        (name, str(each).lower() if isinstance(each, bool) else str(each))
        for name, value in query.items()
        for each in (value if isinstance(value, list | tuple) else [value])
        if each is not None
    ]
    return f"{path}?{urlencode(pairs)}" if pairs else path


def run_link(run_id: str, step: int | None = None) -> str:
    return f"/runs/{quote(run_id, safe='')}" + ("" if step is None else f"#step-{step}")
