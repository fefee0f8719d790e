"""Everything that is known under one trace id, and a bounded cache of traces."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from operator import attrgetter
from typing import Protocol, TypeVar

from cachetools import LRUCache

from shadowloop.records.attributes import PERSONAL_LOG
from shadowloop.records.base import derive_id
from shadowloop.records.messages import CHARACTERS_PER_TOKEN, estimate_tokens
from shadowloop.records.privacy import contains_shared_mask
from shadowloop.records.runs import Run, Step
from shadowloop.server.facts.chats import revision_of
from shadowloop.server.facts.decisions import OperatorDecision
from shadowloop.server.facts.fact import Fact
from shadowloop.server.facts.feedback import Feedback
from shadowloop.server.facts.outcomes import (
    Activation,
    ChargeFact,
    Outcome,
    Rejection,
    ReplyVerdict,
    RunVerdict,
)
from shadowloop.server.facts.replays import (
    Interruption,
    Replay,
    ReplayedTurn,
    TrialEnding,
    TrialPlan,
    UserTurn,
    read_replay_fact,
)
from shadowloop.server.facts.reviews import Review
from shadowloop.server.normalize.duplicates import CallFingerprints, fingerprint_calls
from shadowloop.server.normalize.live_runs import build_runs, with_logged
from shadowloop.server.normalize.span_reader import SpanReader
from shadowloop.server.normalize.spans import (
    ModelSpan,
    NormalizedSpan,
    SpanEvent,
    StoredSpan,
    ToolSpan,
    decode_log,
    decode_span,
)
from shadowloop.server.normalize.transcripts import build_transcript_run
from shadowloop.server.pipeline.conversations import ConversationState
from shadowloop.server.pipeline.operators import build_operator_run
from shadowloop.server.pipeline.warehouse import Warehouse
from shadowloop.server.storage.fact_reader import FactLocation, FactReader

_RECORDING_KINDS = ("span", "log", "transcript", "decision")
_BYTES_PER_FACT = 2_500  # the Python objects around its text


class ReplayLog:
    """The records under one trace id: those of a trial, or the one that begins a replay."""

    def __init__(self) -> None:
        self.plan: TrialPlan | None = None
        self.replay: Replay | None = None
        self.received_ns = 0  # of the newest plan, or when the replay last went on
        self._turns: dict[int, set[ReplayedTurn]] = defaultdict(set)
        self._endings: set[TrialEnding] = set()
        self._interruptions: set[Interruption] = set()

    def add(self, fact: Fact) -> None:
        record = read_replay_fact(fact)
        if isinstance(record, ReplayedTurn):
            self._turns[record.number].add(record)
        elif isinstance(record, TrialEnding):
            self._endings.add(record)
        elif isinstance(record, Interruption):
            self._interruptions.add(record)
        elif fact.received_ns >= self.received_ns:
            self.received_ns = fact.received_ns
            self.plan, self.replay = (
                (record, None) if isinstance(record, TrialPlan) else (None, record)
            )

    @property
    def attempt(self) -> int:
        """The number of the latest attempt."""
        return max((turn.attempt for same in self._turns.values() for turn in same), default=0)

    @property
    def turns(self) -> list[ReplayedTurn]:
        """The turns that count, up to the first that is missing."""
        turns: list[ReplayedTurn] = []
        while same := self._turns.get(len(turns)):
            turn = max(same, key=lambda attempt: (attempt.attempt, -attempt.started_ns))
            if turns and turn.attempt < turns[-1].attempt:
                break
            turns.append(turn)
        return turns

    @property
    def is_finished(self) -> bool:
        reached = self.attempt, len(self.turns)
        return any((ending.attempt, ending.turns) == reached for ending in self._endings)

    @property
    def charged_usd(self) -> float:
        """The cost of every attempt, since each was paid for."""
        return math.fsum(record.charged_usd for record in self._charged_records())

    @property
    def is_estimate(self) -> bool:
        """Whether the true cost of some part of `charged_usd` is unknown."""
        steps = (step for same in self._turns.values() for turn in same for step in turn.play.steps)
        is_marked = any(record.is_estimate for record in self._charged_records())
        return is_marked or any(step.cost_usd is None for step in steps)

    def _charged_records(self) -> list[ReplayedTurn | UserTurn | TrialEnding | Interruption]:
        turns = [turn for same in self._turns.values() for turn in same]
        return [*turns, *(turn.cue for turn in turns), *self._endings, *self._interruptions]


class Trace:
    """The facts under one trace id, and the runs that they make.

    Facts may be added in any order and any number of times: the result is the same.
    """

    def __init__(self, trace_id: str) -> None:
        self.trace_id = trace_id
        self.locations: set[FactLocation] = set()
        self.outcomes: set[Outcome] = set()
        self.reply_verdicts: set[ReplyVerdict] = set()
        self.run_verdicts: set[RunVerdict] = set()
        self.reviews: set[Review] = set()
        self.feedback: dict[Feedback, int] = {}  # and when each was first received
        self.replay_log: ReplayLog | None = None
        self.notice: Activation | Rejection | ChargeFact | None = None
        self.unreadable: dict[str, str] = {}
        self.size = 0
        self.conversation_states: dict[str, ConversationState] = {}
        """The checked part of each conversation that begins in this trace, by its first run."""
        self._newest: tuple[bool, int] | None = None
        self._groups: set[str] = set()
        self._users: set[str] = set()
        self._user_labels: tuple[str, ...] = ()
        self._spans: dict[str, NormalizedSpan] = {}
        self._without_content: dict[str, StoredSpan] = {}
        self._logs: dict[str, dict[str, SpanEvent]] = defaultdict(dict)
        self._personal_logs: dict[str, SpanEvent] = {}
        self._with_unread_logs: dict[str, SpanReader] = {}
        self._transcript: Run | None = None
        self._transcript_rank: tuple[list[int], int] = [], 0
        self._decisions: dict[OperatorDecision, int] = {}  # and when each was first received
        self._runs: list[Run] | None = None
        self.lost_ids: set[str] = set()
        """The masks without a key that stood for its runs' cases and conversations."""

    @property
    def runs(self) -> list[Run]:
        """Its runs. They are built when first asked for, and again after a new span."""
        if self._transcript is not None:
            return [self._transcript]
        self._read_logs()
        if self._runs is None and self._decisions:
            self._runs = [
                self._without_shared_masks(build_operator_run(self.trace_id, self._decisions))
            ]
        if self._runs is None:
            self._runs = list(
                map(self._without_shared_masks, build_runs(self.trace_id, self._spans))
            )
            if self._personal_logs:
                self._runs = with_logged(self._runs, self._personal_logs.values())
        return self._runs

    @property
    def sources(self) -> Counter[tuple[str, str, str | None]]:
        """The number of its spans by service, instrumentation scope and dialect."""
        return Counter((span.service, span.scope, span.dialect) for span in self._spans.values())

    @property
    def fingerprints(self) -> CallFingerprints:
        self._read_logs()
        return fingerprint_calls(self._spans.values())

    @property
    def received_ns(self) -> int | None:
        """When its last recording came, or else its last fact. None if it has no facts."""
        return self._newest[1] if self._newest else None

    @property
    def began_ns(self) -> int:
        """Its start by its sender's clock, or 0 if that is not known."""
        starts = [span.start_ns for span in self._spans.values()]
        return min(filter(None, starts or (run.started_ns for run in self.runs)), default=0)

    @property
    def conversations(self) -> set[str]:
        """The conversations that any of its spans names, in a run or not."""
        named = {span.conversation for span in self._spans.values() if span.conversation}
        return named | self._groups - {self.trace_id}

    @property
    def users(self) -> set[str]:
        labelled = (run.labels.get(label) for run in self.runs for label in self._user_labels)
        return {*self._users, *filter(None, labelled)}

    def dialect_of(self, step: Step) -> str | None:
        span = self._spans.get(step.step_id)
        return span.dialect if span else None

    def add(self, fact: Fact, reader: SpanReader) -> None:
        """Add a fact. A span or a log that cannot be read is listed in `unreadable`."""
        self.locations.add(FactLocation(fact.writer, fact.commit))
        self._user_labels = reader.user_labels
        arrival = fact.kind in _RECORDING_KINDS, fact.received_ns
        self._newest = max(arrival, self._newest or arrival)
        if fact.kind in ("span", "log"):
            self._groups.add(fact.group)
            try:
                (self._add_span if fact.kind == "span" else self._add_log)(fact, reader)
            except Exception as error:  # noqa: BLE001 (one span must not stop a whole store)
                self.unreadable[derive_id(fact.body)] = _cause(error)
            return
        body = fact.body
        self.size += _BYTES_PER_FACT + 3 * len(body)
        if fact.kind == "transcript":
            # The latest state of a chat counts, as it was first received.
            rank = revision_of(fact.envelope), -fact.received_ns - fact.time_ns
            if self._transcript is None or rank > self._transcript_rank:
                run = build_transcript_run(fact, reader.prices, reader.keeps_prompts)
                self._transcript, self._transcript_rank = self._without_shared_masks(run), rank
        elif fact.kind == "decision":
            self._add_decision(OperatorDecision.of(fact), fact.received_ns)
        elif fact.kind == "feedback":
            given, received_ns = Feedback.of(fact), fact.received_ns
            self.feedback[given] = min(received_ns, self.feedback.get(given, received_ns))
        elif fact.kind == "outcome":
            self.outcomes.add(Outcome.model_validate_json(body))
        elif fact.kind == "reply_verdict":
            self.reply_verdicts.add(ReplyVerdict.model_validate_json(body))
        elif fact.kind == "run_verdict":
            self.run_verdicts.add(RunVerdict.model_validate_json(body))
        elif fact.kind == "review":
            self.reviews.add(Review.model_validate_json(body))
        elif fact.kind == "replay":
            self.replay_log = self.replay_log or ReplayLog()
            self.replay_log.add(fact)
        elif fact.kind == "start":
            self.notice = Activation.model_validate_json(body)
        elif fact.kind == "rejection":
            self.notice = Rejection.model_validate_json(body)
        elif fact.kind == "charge":
            self.notice = ChargeFact.model_validate_json(body)

    def _without_shared_masks(self, run: Run) -> Run:
        """Return the run without an id that was masked without a key, which others share."""
        case, conversation = run.case, run.conversation_id
        lost = {name for name in (case, conversation) if name and contains_shared_mask(name)}
        if not lost:
            return run
        self.lost_ids |= lost
        return replace(
            run,
            case=None if case in lost else case,
            conversation_id=None if conversation in lost else conversation,
        )

    def _add_decision(self, decision: OperatorDecision, received_ns: int) -> None:
        self._decisions[decision] = min(received_ns, self._decisions.get(decision, received_ns))
        self._runs = None

    def _add_span(self, fact: Fact, reader: SpanReader) -> None:
        """Add a span. Of two with one id, the one that was received first counts."""
        span = decode_span(fact)
        self._users.update(reader.users_of(span))
        known = self._spans.get(span.span_id)
        if known is not None and known.received_ns <= fact.received_ns:
            return
        normalized = reader.normalize(span, fact.received_ns)
        if isinstance(normalized.detail, ModelSpan) and normalized.detail.context is None:
            self._without_content[span.span_id] = span  # in case logs bring it
            if span.span_id in self._logs:
                self._with_unread_logs[span.span_id] = reader
        self._store_span(normalized)

    def _add_log(self, fact: Fact, reader: SpanReader) -> None:
        span_id, event = decode_log(fact)
        body = fact.body
        self.size += _BYTES_PER_FACT + 3 * len(body)
        if event.name == PERSONAL_LOG:
            self._personal_logs[derive_id(body)], self._runs = event, None
            return
        self._logs[span_id].setdefault(derive_id(body), event)
        if span_id in self._without_content:
            self._with_unread_logs[span_id] = reader

    def _read_logs(self) -> None:
        """Normalize again the spans that have new logs.

        A span has a log for each message, so this is done once for all that have come.
        """
        while self._with_unread_logs:
            span_id, reader = self._with_unread_logs.popitem()
            events = sorted(self._logs[span_id].values(), key=lambda event: event.time_ns)
            span = self._without_content[span_id]._replace(events=events)
            try:
                self._store_span(reader.normalize(span, self._spans[span_id].received_ns))
            except Exception as error:  # noqa: BLE001 (as in `add`)
                self.unreadable[span_id] = _cause(error)

    def _store_span(self, normalized: NormalizedSpan) -> None:
        self._spans[normalized.span_id] = normalized
        self.size += _BYTES_PER_FACT + _text_size(normalized)
        self._runs = None


def load_traces(
    warehouse: Warehouse,
    locations: Mapping[str, Iterable[FactLocation]],
    into: dict[str, Trace],
    *,
    keep_prompts: bool = False,
) -> None:
    """Add the stored facts of these traces to `into`."""
    for trace_id, trace_locations in locations.items():
        into.setdefault(trace_id, Trace(trace_id)).locations.update(trace_locations)
    reader = SpanReader(warehouse.config, keep_prompts)
    for fact in FactReader(warehouse.store).of_traces(locations):
        into[fact.trace_id].add(fact, reader)


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:200]


def _text_size(normalized: NormalizedSpan) -> int:
    detail = normalized.detail
    if isinstance(detail, ToolSpan):
        return len(detail.arguments or "") + len(detail.result or "")
    if not isinstance(detail, ModelSpan):
        return 0
    added = detail.context.added_tokens if detail.context else 0
    decided = estimate_tokens([detail.decision] if detail.decision else [])
    return (added + decided) * CHARACTERS_PER_TOKEN


class _Cacheable(Protocol):
    trace_id: str
    size: int


T = TypeVar("T", bound=_Cacheable)


class TraceCache(LRUCache[str, T]):
    """The most recently assembled traces, so that their next spans need no reading from disk.

    A batch pops a trace while it adds to it, since the size is measured only by `put`.
    """

    def __init__(self, max_bytes: int) -> None:
        super().__init__(max_bytes, getsizeof=attrgetter("size"))

    def put(self, trace: T) -> None:
        if trace.size <= self.maxsize:
            self[trace.trace_id] = trace
