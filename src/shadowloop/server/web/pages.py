"""Rendering the templates, as served pages and as files. Every value is escaped."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import jinja2
from starlette.responses import HTMLResponse

from shadowloop.records.errors import counted
from shadowloop.server.analytics import cells
from shadowloop.server.analytics.links import link, run_link
from shadowloop.server.report import agents, loops, operators, pairs, replay_summary, scores
from shadowloop.server.report import scores as curves
from shadowloop.server.report.query import Report
from shadowloop.server.scores.scoreboard import Scoreboard
from shadowloop.server.web.charts import band_chart, context_chart, line_plot, scatter_plot
from shadowloop.server.web.links import TrialLinks
from shadowloop.server.web.visit import config_notice, signed_in

_UNITS = (("year", 365 * 86_400), ("day", 86_400), ("hour", 3600), ("minute", 60))


def format_time(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def format_iso(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"


def ago(moment: datetime, now: datetime) -> str:
    """Return how long ago `moment` was, in words.

    A moment well ahead of `now`, from a sender with a wrong clock, is shown as a date and time.
    """
    seconds = (now - moment).total_seconds()
    if seconds < -60:
        return format_time(moment)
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
_templates.globals.update(config_notice=config_notice.get)
_templates.globals.update(loop_words=loops, band_chart=band_chart)
_templates.globals.update(score_words=scores, replay_summary=replay_summary, curves=curves)
_templates.globals.update(line_plot=line_plot, scatter_plot=scatter_plot, TrialLinks=TrialLinks)
_templates.filters.update(
    whole=cells.whole, percent=cells.percent, seconds=cells.seconds, dollars=cells.dollars
)
_templates.filters.update(
    counted=counted,
    clock=format_time,
    iso=format_iso,
    ago=lambda moment: ago(moment, datetime.now(UTC)),
)


def render(template: str, /, status_code: int = 200, **values: object) -> HTMLResponse:
    """Return a page of `serve`. Its template must extend base.html."""
    return HTMLResponse(_templates.get_template(template).render(values), status_code)


def render_report(
    report: Report,
    replays: Sequence[Scoreboard] = (),
    *,
    is_served: bool = False,
    agent: str | None = None,
) -> str:
    """Return the report as one HTML file that loads nothing and runs no script.

    With `is_served`, it has the navigation bar, which leads to the pages of `agent`.
    """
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
    """Return a replay's scores as one self-contained HTML file."""
    return _templates.get_template("replay_report.html").render(board=board)


@dataclass(frozen=True)
class ReplayAnswer(Scoreboard):
    """A replay's scores. `status` is what the command's exit code says, and `headline` is why."""

    status: replay_summary.Status
    headline: str


def replay_answer(board: Scoreboard) -> ReplayAnswer:
    """Return a replay's scores in the form that the API and `--json` give."""
    status, headline = replay_summary.overall(board), replay_summary.headline(board)
    return ReplayAnswer(**vars(board), status=status, headline=headline)
