"""Filling the templates. Whatever is written into one is escaped."""

from collections.abc import Sequence
from datetime import UTC, datetime

import jinja2
from starlette.responses import HTMLResponse

from shadowloop.records.errors import counted
from shadowloop.server.analytics import cells
from shadowloop.server.analytics.links import link, run_link
from shadowloop.server.report import agents, loops, operators, pairs, scores, standing
from shadowloop.server.report import scores as curves
from shadowloop.server.report.query import Report
from shadowloop.server.scores.scoreboard import Scoreboard
from shadowloop.server.web import score_charts
from shadowloop.server.web.charts import band_chart, context_chart
from shadowloop.server.web.links import TrialLinks
from shadowloop.server.web.visit import signed_in

_UNITS = (("year", 365 * 86_400), ("day", 86_400), ("hour", 3600), ("minute", 60))


def clock(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def iso(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"


def ago(moment: datetime, now: datetime) -> str:
    """A moment that is well ahead of `now`, by a sender's wrong clock, is given as it is."""
    seconds = (now - moment).total_seconds()
    if seconds < -60:
        return clock(moment)
    for unit, length in _UNITS:
        if seconds >= length:
            return f"{counted(int(seconds // length), unit)} ago"
    return "just now"


_templates = jinja2.Environment(
    # The report takes a stylesheet into itself.
    loader=jinja2.ChoiceLoader(
        [
            jinja2.PackageLoader("shadowloop.server.web", folder)
            for folder in ("templates", "static")
        ]
    ),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals.update(link=link, run_link=run_link, cells=cells, is_signed_in=signed_in.get)
_templates.globals.update(loop_words=loops, band_chart=band_chart)
_templates.globals.update(score_words=scores, standing=standing, curves=curves)
_templates.globals.update(score_charts=score_charts, TrialLinks=TrialLinks)
_templates.filters.update(
    whole=cells.whole, percent=cells.percent, seconds=cells.seconds, dollars=cells.dollars
)
_templates.filters.update(
    counted=counted,
    clock=clock,
    iso=iso,
    ago=lambda moment: ago(moment, datetime.now(UTC)),
)


def render(template: str, /, status_code: int = 200, **values: object) -> HTMLResponse:
    """A page of `serve`. Its template extends base.html."""
    return HTMLResponse(_templates.get_template(template).render(values), status_code)


def render_report(
    report: Report,
    replays: Sequence[Scoreboard] = (),
    *,
    is_served: bool = False,
    agent: str | None = None,
) -> str:
    """One HTML file that loads nothing and runs no script. Served, it leads to `agent`'s pages."""
    page = _templates.get_template("report.html")
    show = {"agents": agents, "cells": cells, "operators": operators, "pairs": pairs}
    return page.render(
        report=report.nested(),
        replays={board.replay.agent: board for board in replays},
        show=show,
        context_chart=context_chart,
        is_served=is_served,
        nav_agent=agent,
    )


def render_replay(board: Scoreboard) -> str:
    """One HTML file, as the report is."""
    return _templates.get_template("replay_report.html").render(board=board)
