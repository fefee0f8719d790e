"""The description of the route that takes feedback.

The ingest role answers it, since only that role has the mask key. See `server/receivers/http.py`.
"""

from fastapi import APIRouter
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from shadowloop.server.ingest.feedback import FeedbackEntry

router = APIRouter(tags=["feedback"])

SEND_SCHEME = {
    "sendToken": {
        "type": "http",
        "scheme": "bearer",
        "description": "One of SHADOWLOOP_SEND_TOKENS. A server that has none asks for none.",
    }
}


# The body is described by hand, because FastAPI would read a declared one, however large.
_ENTRY = FeedbackEntry.model_json_schema()
_SCHEMA = {"oneOf": [_ENTRY, {"type": "array", "items": _ENTRY}]}
_BODY = {"required": True, "content": {"application/json": {"schema": _SCHEMA}}}


class FeedbackReceipt(BaseModel):
    """How many entries are now on disk."""

    accepted: int


@router.post("/api/v1/feedback", openapi_extra={"requestBody": _BODY})
def give_feedback() -> FeedbackReceipt:
    """Store the outcome of a run, a conversation or a case, or a list of them in up to 1 MiB.

    If any entry is wrong, none is stored.
    """
    raise HTTPException(404, "this process only shows the pages; send feedback to the ingest role")
