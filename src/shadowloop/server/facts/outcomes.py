"""The facts that shadowing and the receiver write. Their JSON is part of the store's format."""

from typing import ClassVar, Literal

from pydantic import BaseModel, ConfigDict

from shadowloop.records.base import derive_id
from shadowloop.records.messages import ToolRequest, Usage
from shadowloop.records.runs import Mode, TurnTrace
from shadowloop.server.facts.fact import Fact, Kind, split_body

Result = Literal["answered", "failed", "skipped", "over_budget", "left_out"]
Occasion = Literal["alone", "joined", "took_over"]

# Reasons for skipping a step that lapse if its content arrives later, as logs do.
NO_PROMPT = "no content was captured"
NO_REPLY = "the reference's reply was not captured"

# How the reason starts where a step was skipped through no fault of the candidate: an outage, a
# rate limit, a refused key. The step is taken up again later.
UNAVAILABLE = "the provider is unavailable"
# A control gives this reason. `shadow` tries the step again, as it may have another candidate.
NO_CANDIDATE = "no candidate's prompt fits the step, so it needs no control"
# How the reason starts where a control or a default judge cannot be had at its endpoint.
NOT_SERVED = "the endpoint does not serve the reference's model"
TRUNCATED = (
    "the endpoint cut the prompt short, so the answer says nothing about the model; give the "
    "server a longer context (OLLAMA_CONTEXT_LENGTH for Ollama)"
)

Preference = Literal["reference", "candidate", "equal", "unsure"]

_UNSETTLED = {"untrusted": 1, "failed": 2, "over_budget": 3}  # a judge's results, best first

# The reason of a rejection that stands for a whole message, whose spans nobody could count.
DEAD_LETTER_REASON = "dead letter"


class _FactModel(BaseModel):
    model_config = ConfigDict(frozen=True)

    def _fact(self, kind: Kind, trace_id: str, group: str, time_ns: int) -> Fact:
        return Fact(kind, trace_id, group, time_ns, split_body(self.model_dump_json().encode()))

    def _standalone_fact(self, kind: Kind, time_ns: int) -> Fact:
        own_id = derive_id(kind, self.model_dump_json())
        return self._fact(kind, own_id, own_id, time_ns)


class Outcome(_FactModel):
    """The result of mirroring one step to a model, or one turn to a whole agent.

    For a turn, `step_id` is the first step, and `play` holds the rest.
    """

    run_id: str
    step_id: str
    candidate: str
    definition: str
    worker: str
    result: Result
    reason: str | None = None
    started_ns: int
    ended_ns: int
    model: str | None = None
    """The model that was asked. Of a turn, the first one whose cost is unknown."""
    text: str = ""
    requests: tuple[ToolRequest, ...] = ()
    finish_reason: str | None = None
    usage: Usage | None = None
    cost_usd: float | None = None
    charged_usd: float = 0.0
    """What counted against the budget: `cost_usd`, or an estimate where there was no usage."""
    is_estimate: bool = False
    """Whether the charge rests on an assumed price, or on tokens that were not reported."""
    masked: bool = False
    """Whether the candidate saw masks where the reference saw the values."""
    left_out: tuple[str, ...] = ()
    """The names of what the reference's request had and the candidate's lacked."""
    play: TurnTrace | None = None
    redraws: tuple["Outcome", ...] = ()
    """Further independent answers to the same step or turn.

    The outer `charged_usd` is the total of all draws. `cost_usd` and the times are the first's.
    """
    payer: str | None = None
    """For a default control, the candidate whose budget paid."""

    @property
    def mode(self) -> Mode:
        return "run" if self.play else "step"

    @property
    def step_ids(self) -> tuple[str, ...]:
        return self.play.step_ids if self.play else (self.step_id,)

    @property
    def is_judged(self) -> bool:
        """Whether the candidate was really asked, so that its answer or failure is compared."""
        return self.result in ("answered", "failed")

    @property
    def is_deferred(self) -> bool:
        """Whether the step is asked again later, when there is budget and the provider is up."""
        is_unavailable = self.result == "skipped" and (self.reason or "").startswith(UNAVAILABLE)
        return is_unavailable or self.result == "over_budget"

    def as_fact(self, trace_id: str, conversation_id: str | None) -> Fact:
        """Return the fact, which joins the mirrored run's trace and is assembled with it."""
        return self._fact("outcome", trace_id, conversation_id or trace_id, self.started_ns)


class JudgeVerdict(_FactModel):
    """The result of asking a judge model. Where it gave no verdict, `reason` says why."""

    _KIND: ClassVar[Kind]

    key: str
    definition: str
    model: str
    run_id: str
    worker: str
    result: str
    reason: str
    started_ns: int
    charged_usd: float = 0.0
    is_estimate: bool = True
    """Whether the charge may rest on an assumed price. Earlier releases did not say."""
    payer: str | None = None
    """For a default judge, the candidate whose budget paid."""

    @property
    def is_settled(self) -> bool:
        """Whether the judge gave a usable verdict."""
        return self.result not in _UNSETTLED

    @property
    def precedence(self) -> tuple[int, int, str]:
        """A sort key. The lowest counts: a verdict beats a failure, and then the earliest wins."""
        return _UNSETTLED.get(self.result, 0), self.started_ns, self.worker

    def as_fact(self, trace_id: str, conversation_id: str | None) -> Fact:
        """Return the fact, which joins the run's trace and is erased with it."""
        return self._fact(self._KIND, trace_id, conversation_id or trace_id, self.started_ns)


class ReplyVerdict(JudgeVerdict):
    """A judge's verdict on whether two replies say the same.

    `key` is a digest of the judge's `definition` and of what it was shown. `replies` are the ids
    of the places in the trace where that question arose.
    """

    _KIND = "reply_verdict"

    replies: tuple[str, ...]
    result: Literal["same", "different", "failed", "over_budget"]
    preference: Preference | None = None
    """The answer to a question about which side is better. `result` is then "different"."""

    @property
    def differs(self) -> bool | None:
        return {"same": False, "different": True}.get(self.result)


class Breach(_FactModel):
    """A judged rule that a run broke. `quote` is from what the agent said or called at `step`."""

    rule: str
    step: int
    reason: str
    quote: str
    conflicts_with: str | None = None


class RunVerdict(JudgeVerdict):
    """A judge's verdict on whether a run kept the judged rules.

    `key` is a digest of what had arrived of the run. The result is `untrusted` where the transcript
    did not support some rule's verdict. `breaches` are only those that it did support.
    """

    _KIND = "run_verdict"

    result: Literal["passed", "broken", "untrusted", "failed", "over_budget"]
    breaches: tuple[Breach, ...] = ()
    is_abridged: bool = False


class Activation(_FactModel):
    """A record that `serve` started with these candidates and judges."""

    started_ns: int
    candidates: tuple[str, ...]
    """For each one, a digest of its name, definition and sample."""
    occasion: Occasion = "alone"
    """Whether it ran `alone`, `joined` other replicas, or `took_over` the scheduling of shadow work
    from one of them.
    """

    def as_fact(self) -> Fact:
        return self._standalone_fact("start", self.started_ns)


class Rejection(_FactModel):
    """Spans, or logs, that were refused from an otherwise good request. `request` is its digest."""

    request: str
    reason: str
    spans: int
    kind: Kind = "span"

    def as_fact(self) -> Fact:
        return self._standalone_fact("rejection", 0)


class ChargeFact(_FactModel):
    """What a worker spent in one day on conversations that `removal` took out of the store.

    It was spent on a `candidate`, or else on the judge of `subject`.
    """

    removal: str
    agent: str
    candidate: str | None
    subject: str | None
    worker: str
    day: int
    charged_usd: float

    def as_fact(self) -> Fact:
        return self._standalone_fact("charge", 0)


def utc_day(time_ns: int) -> int:
    """Return the day that a charge counts against, in days since 1970."""
    return time_ns // (86_400 * 10**9)
