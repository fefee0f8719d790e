"""The routes for alerts and their silences."""

import re
from datetime import datetime

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field, field_validator
from starlette.responses import HTMLResponse, RedirectResponse, Response

from shadowloop.server.alerts.alert import DeliveryStatus, State
from shadowloop.server.alerts.silencing import begin_silence, end_silence, read_silences
from shadowloop.server.alerts.state import read_alerts
from shadowloop.server.web.dependencies import WarehouseDep
from shadowloop.server.web.pages import render
from shadowloop.server.web.review_routes import Fields, SizeLimitedRoute, parse_form
from shadowloop.server.web.visit import token_name

router = APIRouter(tags=["alerts"], route_class=SizeLimitedRoute)


class NewSilence(BaseModel):
    """What to silence: an alert by its id, or else those of a rule, of an agent or of both."""

    model_config = ConfigDict(extra="forbid")

    alert: str | None = None
    rule: str | None = None
    agent: str | None = None
    duration: str = Field(description="A length of time, such as 30m, 2h or 7d")


class ShownSilence(BaseModel):
    """A silence. It matches the alerts that agree with each of its fields that is not null."""

    id: str
    alert: str | None
    rule: str | None
    agent: str | None
    until: datetime
    by: str | None = Field(description="The name of the token that began it")


class ShownDelivery(BaseModel):
    """The delivery state of an alert on one channel."""

    status: DeliveryStatus
    delivered_at: datetime | None
    failed_attempts: int
    error: str | None


class ShownAlert(BaseModel):
    """An alert. `since` is when it entered its state, and `deliveries` is keyed by channel."""

    id: str
    rule: str
    agent: str | None
    labels: dict[str, str]
    state: State
    severity: str
    since: datetime
    fired_at: datetime | None
    resolved_at: datetime | None
    silenced_until: datetime | None
    covered_by: str | None
    summary: str
    value: float | None
    link: str
    deliveries: dict[str, ShownDelivery]

    @field_validator("link")
    @classmethod
    def _keep_link_local(cls, link: str) -> str:
        """Replace a link to another site, which a SQL rule may build from an agent's text."""
        return link if re.match(r"/([a-z?]|$)", link) else "/alerts"


@router.get("/api/v1/alerts")
def alerts(warehouse: WarehouseDep, agent: str | None = None) -> list[ShownAlert]:
    """List the alerts: those that fire by their harm, then the pending, then the resolved."""
    chosen = (alert for alert in read_alerts(warehouse.store) if agent in (None, alert.agent))
    return [ShownAlert.model_validate(alert.as_json()) for alert in chosen]


@router.get("/alerts", include_in_schema=False)
def alerts_page(warehouse: WarehouseDep, agent: str | None = None) -> HTMLResponse:
    return render(
        "alerts.html",
        alerts=alerts(warehouse, agent),
        silences=silences(warehouse, agent),
        agent=agent,
    )


@router.get("/api/v1/silences")
def silences(warehouse: WarehouseDep, agent: str | None = None) -> list[ShownSilence]:
    """List the silences that have not ended."""
    return [
        ShownSilence.model_validate(silence.as_json())
        for silence in read_silences(warehouse.store)
        if agent is None or silence.agent in (None, agent)
    ]


@router.post("/api/v1/silences")
def silence(warehouse: WarehouseDep, given: NewSilence) -> ShownSilence:
    """Stop sending the matching alerts for a time. Silencing the same again moves the end."""
    matchers = given.model_dump(exclude={"duration"}) | {"by": token_name.get()}
    begun = begin_silence(warehouse.store, warehouse.config.alerts, given.duration, **matchers)
    return ShownSilence.model_validate(begun.as_json())


@router.delete("/api/v1/silences/{silence_id}")
def unsilence(warehouse: WarehouseDep, silence_id: str) -> ShownSilence:
    """End a silence now."""
    return ShownSilence.model_validate(end_silence(warehouse.store, silence_id).as_json())


@router.post("/alerts", include_in_schema=False)
def silence_form(warehouse: WarehouseDep, fields: Fields) -> Response:
    if "end" in fields:
        unsilence(warehouse, fields["end"])
    else:
        silence(warehouse, parse_form(NewSilence, fields))
    return RedirectResponse("/alerts", 303)
