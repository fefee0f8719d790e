"""What the collector sends to a worker or a service for one turn, and what comes back."""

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
    """The first thing that a worker or a service says. With an `error`, it takes no turns."""

    shadowloop: int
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
    """A call of the reference. `writes_before` counts those since the start of the turn.

    `result_type` is as `sdk.shapes` gives it, or "raised" and the exception's name.
    """

    tool: str
    arguments: str | None
    result: str | None
    result_type: str | None
    failed: bool
    effect: Effect
    in_turn: bool
    writes_before: int
    is_last_resort: bool = False


class TurnRequest(_Message):
    """`effects` are those that the live agent declared. `live_ids` name its provider's history."""

    history: list[dict[str, Any]]
    message: str
    context: Any
    instructions: str | None
    recorded: list[RecordedCall]
    live_ids: list[str]
    manners: dict[str, str] = {}  # by tool, as `sdk.shapes` names them

    effects: dict[str, Effect]
    read_tools: tuple[str, ...]
    handoff_tools: tuple[str, ...]
    ignore_arguments: tuple[str, ...]
    unordered_arguments: tuple[str, ...]
    tolerances: dict[str, Tolerance]
    live_reads: tuple[str, ...]
    stand_ins: dict[str, Any]

    # For a replay. With `improvises`, a call that the recording lacks does not end the turn.
    improvises: bool = False
    tools: tuple[dict[str, Any], ...] = ()
    faults: tuple[Fault, ...] = ()
    seed: str = ""
    canaries: tuple[str, ...] = ()  # under load, those that this conversation may see
    idempotency_keys: tuple[str, ...] = ()
    idempotent_tools: tuple[str, ...] = ()

    prices: dict[str, Price]
    max_steps: int
    max_cost_usd: float
    budget_usd: float | None = None
    """What is left of the budget, where that is less than `max_cost_usd`."""
    timeout_s: float


class TurnResult(_Message):
    """`is_stuck` says that the entry has not returned, so its worker must be replaced.

    One that `is_part` holds a single step or write, and is sent at once in case the worker dies.
    """

    result: Literal["answered", "failed", "skipped", "over_budget"]
    reason: str | None = None
    reply: str = ""
    play: TurnTrace = TurnTrace()
    duration_ns: int = 0
    charged_usd: float = 0.0
    is_estimate: bool = False
    """Whether the charge rests on an assumed price, or on tokens that were not reported."""
    is_stuck: bool = False
    is_part: bool = False
