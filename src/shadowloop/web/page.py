"""Fill the templates. Whatever is written into one is escaped."""

from collections.abc import Sequence
from datetime import UTC, datetime

import jinja2
from starlette.responses import HTMLResponse

from shadowloop.analytics.display import (
    agents,
    cells,
    curves,
    loops,
    operators,
    pairs,
    scores,
    standing,
)
from shadowloop.analytics.links import link, run_link
from shadowloop.analytics.report import Report
from shadowloop.analytics.scores.scoreboard import Scoreboard
from shadowloop.records.words import counted
from shadowloop.web import score_charts, times
from shadowloop.web.band_charts import band_chart
from shadowloop.web.charts import context_chart
from shadowloop.web.trial_links import TrialLinks
from shadowloop.web.visit import signed_in

_templates = jinja2.Environment(
    # The report takes a stylesheet into itself.
    loader=jinja2.ChoiceLoader(
        [jinja2.PackageLoader("shadowloop.web", folder) for folder in ("templates", "static")]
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
    clock=times.clock,
    iso=times.iso,
    ago=lambda moment: times.ago(moment, datetime.now(UTC)),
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
