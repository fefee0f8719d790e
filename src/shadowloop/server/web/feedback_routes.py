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


class FeedbackReceipt(BaseModel):
    """How many entries are now on disk."""

    accepted: int


@router.post("/api/v1/feedback")
def give_feedback(feedback: FeedbackEntry | list[FeedbackEntry]) -> FeedbackReceipt:
    """Store the outcome of a run, a conversation or a case, or a list of them in up to 1 MiB.

    If any entry is wrong, none is stored.
    """
    raise HTTPException(404, "this process only shows the pages; send feedback to the ingest role")
