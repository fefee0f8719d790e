"""The messages between the server and a candidate's worker or service.

The two sides may have different releases installed, so `PROTOCOL` versions these fields.
"""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from shadowloop.records.faults import Fault
from shadowloop.records.matching import Tolerance
from shadowloop.records.prices import Price
from shadowloop.records.runs import Effect, TurnTrace
from shadowloop.sdk.candidate.entry_source import EntrySource

PROTOCOL = 2
SETUP_VARIABLE = "SHADOWLOOP_WORKER"


class _Message(BaseModel):
    model_config = ConfigDict(frozen=True)


class Handshake(_Message):
    """The first message of a worker or a service. With an `error`, it accepts no turns."""

    shadowloop: int
    """The sender's `PROTOCOL`."""
    error: str | None = None


class ServiceSetup(_Message):
    """What a worker of `shadow_app` finds in `SETUP_VARIABLE`.

    `path` and `argv` are the service's. Where it gave no allow list, `model_endpoints` are the
    addresses that were opened for model requests alone.
    """

    source: EntrySource
    path: list[str]
    argv: list[str]
    model_endpoints: tuple[str, ...] | None = None


class RecordedCall(_Message):
    """A tool call of the reference, which can answer the same call of a candidate."""

    tool: str
    arguments: str | None
    result: str | None
    result_type: str | None
    """What `snapshots.result_type` returned, or "raised" and the exception's name."""
    failed: bool
    effect: Effect
    in_turn: bool
    """Whether the call was made in this turn, and not in another of the conversation."""
    writes_before: int
    """How many writes the reference had made since the start of the turn."""
    is_last_resort: bool = False
    """Whether it may answer a read only when no other call does."""


class TurnRequest(_Message):
    """All that a candidate needs to run one turn: its input, the recording and the limits."""

    history: list[dict[str, Any]]
    message: str
    context: Any
    instructions: str | None
    recorded: list[RecordedCall]
    live_ids: list[str]
    """The ids of history that the provider keeps for the live agent, which must not change."""
    manners: dict[str, str] = {}
    """The return kind of each tool whose function does not declare it."""

    effects: dict[str, Effect]
    """The effects that the live agent declared, by tool."""
    read_tools: tuple[str, ...]
    handoff_tools: tuple[str, ...]
    ignore_arguments: tuple[str, ...]
    unordered_arguments: tuple[str, ...]
    tolerances: dict[str, Tolerance]
    live_reads: tuple[str, ...]
    stand_ins: dict[str, Any]

    improvises: bool = False
    """Whether a call that the recording lacks gets a stub result instead of ending the turn.

    Only a replay sets this field and the others in its group.
    """
    tools: tuple[dict[str, Any], ...] = ()
    faults: tuple[Fault, ...] = ()
    seed: str = ""
    canaries: tuple[str, ...] = ()
    """Under load, the markers that this conversation may see. Any other is a leak."""
    idempotency_keys: tuple[str, ...] = ()
    idempotent_tools: tuple[str, ...] = ()

    prices: dict[str, Price]
    max_steps: int
    max_cost_usd: float
    budget_usd: float | None = None
    """What is left of the budget, where that is less than `max_cost_usd`."""
    timeout_s: float


class TurnResult(_Message):
    """What a candidate did in one turn, and what that cost."""

    result: Literal["answered", "failed", "skipped", "over_budget"]
    reason: str | None = None
    reply: str = ""
    play: TurnTrace = TurnTrace()
    duration_ns: int = 0
    charged_usd: float = 0.0
    is_estimate: bool = False
    """Whether the charge rests on an assumed price, or on tokens that were not reported."""
    is_stuck: bool = False
    """Whether the entry has not returned, so that its worker must be replaced."""
    is_part: bool = False
    """Whether it holds a single step or write, which is sent at once in case the worker dies."""
