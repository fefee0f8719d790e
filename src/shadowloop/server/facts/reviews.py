"""A person's verdict on one divergence. Its JSON is part of the store's format."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from shadowloop.server.facts.fact import Fact, split_body

ReviewVerdict = Literal["reference", "candidate", "both_fine", "both_wrong"]


class Review(BaseModel):
    """A person's verdict on one pair.

    A shadow's run id comes from its definition, so an edited candidate has no reviews.
    """

    model_config = ConfigDict(frozen=True)

    reference_run_id: str
    candidate_run_id: str
    step: int | None
    difference: str
    """A digest of the calls that differed, so that the review lapses if they change."""
    verdict: ReviewVerdict
    """The side that was right. In a control's pair, the control is the candidate."""
    note: str | None = None
    is_blind: bool
    reviewed_ns: int
    reviewer: str | None = None
    """The name of the token that it was given with."""

    def as_fact(self, trace_id: str, conversation_id: str | None) -> Fact:
        """Return the fact, which joins the trace of the candidate's run and is erased with it."""
        body = split_body(self.model_dump_json().encode())
        return Fact("review", trace_id, conversation_id or trace_id, self.reviewed_ns, body)
