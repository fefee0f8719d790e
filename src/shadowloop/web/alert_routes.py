"""The alerts, as `serve` last judged them."""

import re
from datetime import datetime

from fastapi import APIRouter
from pydantic import BaseModel, field_validator
from starlette.responses import HTMLResponse

from shadowloop.alerts.alert import DeliveryStatus, State
from shadowloop.alerts.state import read_alerts
from shadowloop.web.dependencies import Tables
from shadowloop.web.page import render

router = APIRouter(tags=["alerts"])


class ShownDelivery(BaseModel):
    status: DeliveryStatus
    delivered_at: datetime | None
    failed_attempts: int
    error: str | None


class ShownAlert(BaseModel):
    """`since` is when it entered its state. `deliveries` is by channel."""

    id: str
    rule: str
    agent: str | None
    labels: dict[str, str]
    state: State
    severity: str
    since: datetime
    fired_at: datetime | None
    resolved_at: datetime | None
    summary: str
    value: float | None
    link: str
    deliveries: dict[str, ShownDelivery]

    @field_validator("link")
    @classmethod
    def _on_this_server(cls, link: str) -> str:
        """A rule's SQL may build its link from what an agent sent."""
        return link if re.match(r"/([a-z?]|$)", link) else "/alerts"


@router.get("/api/v1/alerts")
def alerts(derived: Tables, agent: str | None = None) -> list[ShownAlert]:
    """Firing, then pending, then resolved, and the newest first in each."""
    chosen = (each for each in read_alerts(derived.store) if agent in (None, each.agent))
    return [ShownAlert.model_validate(each.as_json()) for each in chosen]


@router.get("/alerts", include_in_schema=False)
def alerts_page(derived: Tables, agent: str | None = None) -> HTMLResponse:
    return render("alerts.html", alerts=alerts(derived, agent), agent=agent)
