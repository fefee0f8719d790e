"""The report, as `shadowloop report --html` writes it."""

from fastapi import APIRouter
from starlette.responses import HTMLResponse

from shadowloop.analytics.report import build_report
from shadowloop.analytics.scores.reading import newest_scores
from shadowloop.analytics.since import parse_since
from shadowloop.web.dependencies import Recent, Tables
from shadowloop.web.page import render_report

router = APIRouter()

# The report is one file, so its styles are inside it.
_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; img-src data: 'self'; form-action 'self'; "
    "frame-ancestors 'none'"
)


@router.get("/report", include_in_schema=False)
def report_page(
    derived: Tables, recent: Recent, agent: str | None = None, since: str | None = None
) -> HTMLResponse:

    def make() -> HTMLResponse:
        start = parse_since(since) if since else None
        report = build_report(derived, agent, start)
        page = render_report(
            report, newest_scores(derived, agent, start), is_served=True, agent=agent
        )
        return HTMLResponse(page, headers={"Content-Security-Policy": _POLICY})

    return recent(make)
