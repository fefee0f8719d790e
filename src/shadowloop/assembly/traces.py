"""Everything known under one trace id, and a bounded cache of such traces."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Generic, Protocol, TypeVar

from shadowloop.assembly.conversations import Thread
from shadowloop.assembly.decisions import build_operator_run
from shadowloop.assembly.derived import Derived
from shadowloop.assembly.echoes import Marks, mark_calls
from shadowloop.assembly.live_runs import build_runs
from shadowloop.assembly.logged import with_logged
from shadowloop.assembly.observations import ModelSeen, Observation, ToolSeen
from shadowloop.assembly.replay_log import ReplayLog
from shadowloop.assembly.span_reader import SpanReader
from shadowloop.assembly.spans import Event, Span, decode_log, decode_span
from shadowloop.assembly.transcripts import build_transcript_run
from shadowloop.records.attributes import PERSONAL_LOG
from shadowloop.records.decisions import Decision
from shadowloop.records.facts import Fact
from shadowloop.records.ids import derive_id
from shadowloop.records.messages import CHARACTERS_PER_TOKEN, estimate_tokens
from shadowloop.records.outcomes import (
    Charge,
    Outcome,
    Rejection,
    ReplyVerdict,
    RunVerdict,
    Started,
)
from shadowloop.records.privacy import holds_shared_mask
from shadowloop.records.reviews import Review
from shadowloop.records.runs import Run, Step
from shadowloop.store.fact_reader import FactReader, Place

_FIRST_HAND = ("span", "log", "transcript", "decision")
_BYTES_PER_FACT = 2_500  # the Python objects around its text


class Trace:
    """Facts may be added in any order and any number of times: the result is the same."""

    def __init__(self, trace_id: str) -> None:
        self.trace_id = trace_id
        self.places: set[Place] = set()
        self.outcomes: set[Outcome] = set()
        self.reply_verdicts: set[ReplyVerdict] = set()
        self.run_verdicts: set[RunVerdict] = set()
        self.reviews: set[Review] = set()
        self.replay_log: ReplayLog | None = None
        self.notice: Started | Rejection | Charge | None = None
        self.unreadable: dict[str, str] = {}
        self.size = 0
        self.threads: dict[str, Thread] = {}  # those that begin here, as far as they were settled
        self._newest: tuple[bool, int] | None = None
        self._groups: set[str] = set()
        self._users: set[str] = set()
        self._user_labels: tuple[str, ...] = ()
        self._spans: dict[str, Observation] = {}
        self._without_content: dict[str, Span] = {}
        self._logs: dict[str, dict[str, Event]] = defaultdict(dict)
        self._personal_logs: dict[str, Event] = {}
        self._with_unread_logs: dict[str, SpanReader] = {}
        self._transcript: Run | None = None
        self._decisions: dict[Decision, int] = {}  # and when each was first received
        self._runs: list[Run] | None = None
        self.lost_ids: set[str] = set()
        """The masks without a key that stood for its runs' cases and conversations."""

    @property
    def runs(self) -> list[Run]:
        if self._transcript is not None:
            return [self._transcript]
        self._read_logs()
        if self._runs is None and self._decisions:
            self._runs = [self._apart(build_operator_run(self.trace_id, self._decisions))]
        if self._runs is None:
            self._runs = list(map(self._apart, build_runs(self.trace_id, self._spans)))
            if self._personal_logs:
                self._runs = with_logged(self._runs, self._personal_logs.values())
        return self._runs

    @property
    def sources(self) -> Counter[tuple[str, str, str | None]]:
        """Spans by service, instrumentation scope and dialect."""
        return Counter((span.service, span.scope, span.dialect) for span in self._spans.values())

    @property
    def marks(self) -> Marks:
        self._read_logs()
        return mark_calls(self._spans.values())

    @property
    def received_ns(self) -> int | None:
        """When its last recording came, or else its last fact. None if it has no facts."""
        return self._newest[1] if self._newest else None

    @property
    def began_ns(self) -> int:
        """By its sender's clock, or 0 if that is not known."""
        starts = [span.start_ns for span in self._spans.values()]
        return min(filter(None, starts or (run.started_ns for run in self.runs)), default=0)

    @property
    def conversations(self) -> set[str]:
        """Those that any of its spans names, in a run or not."""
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
        self.places.add(Place(fact.writer, fact.commit))
        self._user_labels = reader.user_labels
        arrival = fact.kind in _FIRST_HAND, fact.received_ns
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
            run = build_transcript_run(fact, reader.prices, reader.keeps_prompts)
            if self._transcript is None or run.received_ns < self._transcript.received_ns:
                self._transcript = self._apart(run)
        elif fact.kind == "decision":
            self._add_decision(Decision.of(fact), fact.received_ns)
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
            self.notice = Started.model_validate_json(body)
        elif fact.kind == "rejection":
            self.notice = Rejection.model_validate_json(body)
        elif fact.kind == "charge":
            self.notice = Charge.model_validate_json(body)

    def _apart(self, run: Run) -> Run:
        """Return the run without an id that was masked without a key, which others share."""
        case, conversation = run.case, run.conversation_id
        lost = {each for each in (case, conversation) if each and holds_shared_mask(each)}
        if not lost:
            return run
        self.lost_ids |= lost
        return replace(
            run,
            case=None if case in lost else case,
            conversation_id=None if conversation in lost else conversation,
        )

    def _add_decision(self, decision: Decision, received_ns: int) -> None:
        self._decisions[decision] = min(received_ns, self._decisions.get(decision, received_ns))
        self._runs = None

    def _add_span(self, fact: Fact, reader: SpanReader) -> None:
        """Of two spans with one id, the one that was received first counts."""
        span = decode_span(fact)
        self._users.update(reader.users_of(span))
        known = self._spans.get(span.span_id)
        if known is not None and known.received_ns <= fact.received_ns:
            return
        observation = reader.observe(span, fact.received_ns)
        if isinstance(observation.seen, ModelSeen) and observation.seen.context is None:
            self._without_content[span.span_id] = span  # in case logs bring it
            if span.span_id in self._logs:
                self._with_unread_logs[span.span_id] = reader
        self._keep(observation)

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
        """A span has a log for each message, so it is read again once for all that have come."""
        while self._with_unread_logs:
            span_id, reader = self._with_unread_logs.popitem()
            events = sorted(self._logs[span_id].values(), key=lambda event: event.time_ns)
            span = self._without_content[span_id]._replace(events=events)
            try:
                self._keep(reader.observe(span, self._spans[span_id].received_ns))
            except Exception as error:  # noqa: BLE001 (as in `add`)
                self.unreadable[span_id] = _cause(error)

    def _keep(self, observation: Observation) -> None:
        self._spans[observation.span_id] = observation
        self.size += _BYTES_PER_FACT + _text_size(observation)
        self._runs = None


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:200]


def _text_size(observation: Observation) -> int:
    seen = observation.seen
    if isinstance(seen, ToolSeen):
        return len(seen.arguments or "") + len(seen.result or "")
    if not isinstance(seen, ModelSeen):
        return 0
    added = seen.context.added_tokens if seen.context else 0
    decided = estimate_tokens([seen.decision] if seen.decision else [])
    return (added + decided) * CHARACTERS_PER_TOKEN


def load_traces(
    derived: Derived,
    places: Mapping[str, Iterable[Place]],
    into: dict[str, Trace],
    *,
    keep_prompts: bool = False,
) -> None:
    """Add the stored facts of these traces to `into`."""
    for trace_id, trace_places in places.items():
        into.setdefault(trace_id, Trace(trace_id)).places.update(trace_places)
    reader = SpanReader(derived.config, keep_prompts)
    for fact in FactReader(derived.store).of_traces(places):
        into[fact.trace_id].add(fact, reader)


class _Cacheable(Protocol):
    trace_id: str
    size: int


T = TypeVar("T", bound=_Cacheable)


class TraceCache(Generic[T]):
    """The most recently assembled traces, so that their next spans need no reading from disk."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._bytes = 0
        self._traces: OrderedDict[str, T] = OrderedDict()

    def take(self, trace_id: str) -> T | None:
        trace = self._traces.pop(trace_id, None)
        self._bytes -= trace.size if trace else 0
        return trace

    def clear(self) -> None:
        self._traces.clear()
        self._bytes = 0

    def put(self, trace: T) -> None:
        self._traces[trace.trace_id] = trace
        self._bytes += trace.size
        while self._bytes > self._max_bytes:
            self.take(next(iter(self._traces)))
