"""The report as one HTML file that loads nothing and runs no script."""

import jinja2

from shadowloop.analytics.display import agents, cells, operators, pairs
from shadowloop.analytics.report import Report
from shadowloop.web.charts import context_chart

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("shadowloop.web"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render_report(report: Report) -> str:
    page = _templates.get_template("report.html")
    show = {"agents": agents, "cells": cells, "operators": operators, "pairs": pairs}
    return page.render(report=report.nested(), show=show, context_chart=context_chart)
