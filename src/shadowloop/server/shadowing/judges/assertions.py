"""The judge that checks a run against the assertions that only a model can apply.

The judge is shown a `JudgeExcerpt` of the conversation. A violation counts only if the judge quotes
words that are really in that excerpt.
"""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import orjson
from cachetools import LRUCache

from shadowloop.formats.values import fields, text
from shadowloop.records.errors import counted
from shadowloop.records.events import AssistantMessage, Event, InputMessage, ToolCallEvent
from shadowloop.records.messages import CHARACTERS_PER_TOKEN, Message
from shadowloop.records.runs import Run
from shadowloop.server.analytics.queries import Row
from shadowloop.server.candidates.model_client import (
    LIKELY_ANSWER_TOKENS,
    ModelAnswer,
    object_schema,
    without_verdict,
)
from shadowloop.server.checks.runner import is_recalled
from shadowloop.server.checks.shadows import Recorded, beside_recording
from shadowloop.server.config.assertions import SELF_CONTRADICTION, JudgedRules
from shadowloop.server.facts.outcomes import Breach, RunVerdict
from shadowloop.server.pipeline.assembler import locate_traces, look_up
from shadowloop.server.pipeline.conversations import annotate_run, evaluate_conversation
from shadowloop.server.pipeline.judged import effective_verdict, verdict_key
from shadowloop.server.pipeline.shadow_runs import build_shadow
from shadowloop.server.pipeline.shadows import by_candidate
from shadowloop.server.pipeline.traces import Trace, load_traces
from shadowloop.server.pipeline.warehouse import AssemblyProgress, Warehouse
from shadowloop.server.shadowing.experiments import why_left_out
from shadowloop.server.shadowing.judges.worker import JudgeWorker
from shadowloop.server.storage.fact_writer import Committer

Entry = dict[str, Any]

_CUT = " [cut] "
_MAX_EARLIER_ENTRIES = 500  # This bounds the work for each run of a long conversation.
_MIN_RESULT_CHARACTERS = 200
_TEXT_TO_RESULT_RATIO = 5  # Other text may be so many times as long as a tool's result.
_FRAME_BYTES = 100  # This covers the keys around the entries, and the counts of those left out.
_MAX_REMEMBERED = 50_000
_AGENT_KEYS = ("agent", "called", "arguments", "recorded_text", "recorded_call")
_RECORDED_KEYS = {"agent": "recorded_text", "called": "recorded_call"}
_SHADOW_NOTE = """\
In this run, the entries that have a "step" are what the agent would have said or called at that \
point. Judge only those, each in the light of what comes before it. "recorded_text" and \
"recorded_call" are what it really said and called there, and the conversation went on from those. \
They are context, as "earlier" is. To differ from the recorded entries that follow a step is no \
contradiction, and nor is it to differ from a step that those entries replaced."""
# A quotation may differ in case, spacing, quotation marks, escapes and Markdown's emphasis.
_TOKEN = re.compile(r"[a-z0-9]+|[^\s\"'`*\\\u2018\u2019\u201c\u201d]")

_VERDICTS = ["kept", "broken"]
# The reason comes first, so that the verdict can follow from it.
_RULE_SCHEMA = object_schema(
    {
        "reason": {"type": "string"},
        "verdict": {"type": "string", "enum": _VERDICTS},
        "step": {"type": ["integer", "null"]},
        "quote": {"type": ["string", "null"]},
        "conflicts_with": {"type": ["string", "null"]},
    }
)


@dataclass(frozen=True, slots=True)
class JudgeExcerpt:
    """The part of a conversation that the judge is shown.

    Only the entries for what the agent said and called in the run have a `step`.
    """

    earlier: Sequence[Entry]
    run: Sequence[Entry]
    is_abridged: bool

    @property
    def json(self) -> str:
        return orjson.dumps({"earlier": self.earlier, "run": self.run}).decode()

    def has_step(self, step: int) -> bool:
        return any(entry.get("step") == step for entry in self.run)

    def agent_said(self, quote: str, step: int | None = None) -> bool:
        """Return whether the agent said this, at the given step of the run or else anywhere."""
        entries = (*self.earlier, *self.run)
        chosen = (entry for entry in entries if step is None or entry.get("step") == step)
        return _contains_quote(
            quote, (" ".join(entry.get(key, "") for key in _AGENT_KEYS) for entry in chosen)
        )

    def anyone_said(self, quote: str) -> bool:
        values = (value for entry in (*self.earlier, *self.run) for value in entry.values())
        return self.agent_said(quote) or _contains_quote(quote, map(str, values))


class ParsedVerdicts(NamedTuple):
    """The violations in a judge's answer that passed the checks."""

    breaches: list[Breach]
    doubts: list[str]
    """For each rule whose verdict is not trusted, the reason."""


class _PendingRun(NamedTuple):
    run: Run
    """The recorded run, which the verdict is stored and erased with."""
    judged: Run
    """That run, or one of its shadows."""
    excerpt: JudgeExcerpt
    was_tried: bool


class RunJudge(JudgeWorker[_PendingRun]):
    """The judge of an agent's judged assertions, which asks once about each run or shadow."""

    subject = "runs"
    _TITLE = "the judged assertions"
    _TABLE = "assertions", "judged"
    _PENDING = "unjudged_runs", "judged_runs"

    def __init__(
        self,
        warehouse: Warehouse,
        committer: Committer,
        agent: str,
        rules: JudgedRules,
        retryable: Collection[str] = (),
    ) -> None:
        super().__init__(warehouse, committer, agent, {None: rules}, rules.identity, retryable)
        self._judge = rules
        # A verdict is in the tables only a moment after it is stored.
        self._asked: LRUCache[str, bool] = LRUCache(_MAX_REMEMBERED)

    def change_key(self, progress: AssemblyProgress) -> object:
        return progress.rows

    def choose(self, pending: list[Row]) -> list[Row]:
        candidates = self._warehouse.config.agent(self._agent).candidates

        def is_outdated(run: Row) -> bool:
            candidate = candidates.get(run["candidate"]) if run["definition"] else None
            return candidate is not None and not run["definition"].startswith(candidate.definition)

        return [
            run for run in pending if not (is_outdated(run) or why_left_out(run, [self._judge]))
        ]

    def summary(self) -> str:
        if not self._results:
            return "no runs were left to judge"
        passed, broken = self._results["passed"], self._results["broken"]
        return (
            f"{counted(passed + broken, 'run')} judged ({broken:,} broke a rule, model-labelled), "
            f"{self._failures.total():,} unknown{self._cost}"
        )

    def _load(self, pending: Sequence[Row]) -> list[_PendingRun]:
        traces = _whole_conversations(self._warehouse, {row["trace_id"] for row in pending})
        runs = {run.run_id: run for trace in traces.values() for run in trace.runs}
        settings = evaluate_conversation(list(runs.values()), self._warehouse.config)
        max_bytes = self._judge.max_transcript_tokens * CHARACTERS_PER_TOKEN
        agent, wanted = (
            self._warehouse.config.agent(self._agent),
            {row["run_id"] for row in pending},
        )
        work = []
        for run_id in dict.fromkeys(row["recorded_run_id"] for row in pending):
            if (run := runs.get(run_id)) is None:
                continue
            trace, checked = traces[run.trace_id], settings[run_id].checked
            annotated = annotate_run(run, settings[run_id])
            outcomes = [outcome for outcome in trace.outcomes if outcome.run_id == run_id]
            sides: list[tuple[Run, Sequence[Event | Recorded]]] = [(run, checked.events)]
            for by_step in by_candidate(annotated, outcomes):
                shadow = build_shadow(annotated, checked, by_step, agent)
                if shadow and shadow.run.run_id in wanted:
                    sides.append((shadow.run, beside_recording(checked, shadow.run, shadow.turns)))
            for judged, events in sides:
                known = effective_verdict(judged, trace.run_verdicts, self._judge)
                is_open = known is None or known.result in self._retryable
                if judged.run_id in wanted and is_open and verdict_key(judged) not in self._asked:
                    excerpt = excerpt_of(checked.earlier, events, max_bytes)
                    work.append(_PendingRun(run, judged, excerpt, was_tried=known is not None))
        return work

    async def _judge_one(self, work: _PendingRun) -> None:
        run, excerpt, rules = work.run, work.excerpt, self._judge.in_force
        note = f"\n\n{_SHADOW_NOTE}" if work.judged.mirror else ""
        messages = [
            {"role": "system", "content": self._judge.system_prompt + note},
            {"role": "user", "content": excerpt.json},
        ]
        output_tokens = len(rules) * LIKELY_ANSWER_TOKENS
        answer = await self._clients[None].ask(messages, answer_schema(rules), output_tokens)
        if self._is_deferred(answer):
            return
        verdict = RunVerdict(
            key=verdict_key(work.judged),
            definition=self._judge.definition,
            model=self._judge.model,
            is_abridged=excerpt.is_abridged,
            **self._verdict_fields(run, answer),
            **self._read(answer, excerpt),
        )
        await self._record(run, verdict, was_tried=work.was_tried)
        self._asked[verdict.key] = True

    def _read(self, answer: ModelAnswer, excerpt: JudgeExcerpt) -> dict[str, Any]:
        parsed = read_verdicts(answer.as_object(), self._judge.in_force, excerpt)
        if parsed is None:
            result, reason = without_verdict(answer)
            return {"result": result, "reason": self._storable_text(reason)}
        return {
            "result": "untrusted" if parsed.doubts else "broken" if parsed.breaches else "passed",
            "reason": self._storable_text("; ".join(parsed.doubts)),
            "breaches": tuple(map(self._storable_breach, parsed.breaches)),
        }

    def _storable_breach(self, breach: Breach) -> Breach:
        texts = breach.model_dump(include={"reason", "quote", "conflicts_with"}, exclude_none=True)
        return breach.model_copy(update={key: self._storable_text(texts[key]) for key in texts})


def excerpt_of(
    earlier: Sequence[Event], events: Sequence[Event | Recorded], max_bytes: int
) -> JudgeExcerpt:
    """Return an excerpt of a run's events and those before it, in at most `max_bytes`.

    Long texts are cut first, and tools' results most. Then the oldest entries are dropped, and last
    the middle of the run.
    """
    history: list[Event] = [*earlier]
    own: list[Event | Recorded] = []
    for event in events:
        if isinstance(event, Recorded) or not is_recalled(event):
            own.append(event)
        else:
            history.append(event)
    before = _entries(history[-_MAX_EARLIER_ENTRIES:], has_steps=False)
    run = _entries(own, has_steps=True)
    free_bytes = max_bytes - _FRAME_BYTES
    is_abridged = len(history) > _MAX_EARLIER_ENTRIES
    if is_abridged:
        before.insert(0, {"left_out": len(history) - _MAX_EARLIER_ENTRIES})

    max_length = free_bytes
    while True:
        short_before, short_run = _shortened(before, max_length), _shortened(run, max_length)
        if _size(short_before) + _size(short_run) <= free_bytes:
            is_whole = short_before == before and short_run == run
            return JudgeExcerpt(short_before, short_run, is_abridged or not is_whole)
        if max_length == _MIN_RESULT_CHARACTERS:
            break
        max_length = max(max_length // 2, _MIN_RESULT_CHARACTERS)

    short_run = _keep_ends(short_run, free_bytes - min(_size(short_before), free_bytes // 4))
    newest = _prefix_that_fits(short_before[::-1], free_bytes - _size(short_run))[::-1]
    return JudgeExcerpt(
        [*_left_out(len(before) - len(newest)), *newest], short_run, is_abridged=True
    )


def abridged_messages(messages: Sequence[Message], max_bytes: int) -> list[Entry]:
    """Return a prompt cut to a size: long texts first, and then the middle of the conversation."""
    entries: list[Entry] = []
    for message in messages:
        entries += [{"result": result.content} for result in message.results]
        if message.text:
            entries.append({message.role: message.text})
        entries += [
            {"called": request.name, "arguments": request.arguments} for request in message.requests
        ]
    max_length = max_bytes
    while (
        _size(short := _shortened(entries, max_length)) > max_bytes
        and max_length > _MIN_RESULT_CHARACTERS
    ):
        max_length = max(max_length // 2, _MIN_RESULT_CHARACTERS)
    return _keep_ends(short, max_bytes)


def answer_schema(rules: Collection[str]) -> dict[str, Any]:
    """Return a schema with a verdict for every rule, so that none passes by being forgotten."""
    return object_schema(dict.fromkeys(rules, _RULE_SCHEMA))


def read_verdicts(
    answer: Mapping[str, Any], rules: Collection[str], excerpt: JudgeExcerpt
) -> ParsedVerdicts | None:
    """Return the checked verdicts in an answer, or None if it is about none of the rules."""
    if not any(fields(answer.get(rule)) for rule in rules):
        return None
    parsed = ParsedVerdicts([], [])
    for rule in rules:
        rule_answer = fields(answer.get(rule))
        verdict = (text(rule_answer.get("verdict")) or "").strip().lower()
        if verdict not in _VERDICTS:
            parsed.doubts.append(f"the judge gave no verdict on a rule: {rule}")
        elif verdict == "broken":
            breach = Breach(
                rule=rule,
                step=_step_number(rule_answer.get("step")),
                reason=text(rule_answer.get("reason")) or "the judge gave no reason",
                quote=text(rule_answer.get("quote")) or "",
                conflicts_with=text(rule_answer.get("conflicts_with")) or None,
            )
            if doubt := _doubt(breach, excerpt):
                parsed.doubts.append(f"{doubt}: {rule}")
            else:
                parsed.breaches.append(breach)
    return parsed


def _normalized(text: str) -> str:
    """Return the text without what may differ in a faithful quotation."""
    return " ".join(_TOKEN.findall(text.casefold().replace("\\n", " "))).strip(" .…")


def _contains_quote(quote: str, texts: Iterable[str]) -> bool:
    words = _normalized(quote)
    return bool(words) and any(f" {words} " in f" {_normalized(text)} " for text in texts)


def _entries(events: Iterable[Event | Recorded], *, has_steps: bool) -> list[Entry]:
    entries = []
    for event in events:
        entry: Entry = {}
        if isinstance(event, InputMessage):
            entry = {"result" if event.by == "tool" else event.by: event.text}
        elif isinstance(event, Recorded):
            said = _agent_fields(event.event)
            entry = {_RECORDED_KEYS.get(key, key): value for key, value in said}
        elif isinstance(event, (AssistantMessage, ToolCallEvent)):
            entry = {"step": event.step if has_steps else None, **dict(_agent_fields(event))}
        if entry:
            entries.append({key: value for key, value in entry.items() if value is not None})
    return entries


def _agent_fields(event: AssistantMessage | ToolCallEvent) -> Iterator[tuple[str, object]]:
    if isinstance(event, AssistantMessage):
        yield "agent", event.text
    else:
        call = event.call
        yield from (("called", call.tool), ("arguments", call.arguments), ("result", call.result))
        yield "failed", call.failed or None


def _shortened(entries: Sequence[Entry], max_result_length: int) -> list[Entry]:
    def short(key: str, value: object) -> object:
        max_length = max_result_length * (1 if key == "result" else _TEXT_TO_RESULT_RATIO)
        if not isinstance(value, str) or len(value) <= max_length:
            return value
        return value[: max_length * 2 // 3] + _CUT + value[-(max_length // 3 - len(_CUT)) :]

    return [{key: short(key, value) for key, value in entry.items()} for entry in entries]


def _keep_ends(run: list[Entry], free_bytes: int) -> list[Entry]:
    """Drop entries from the middle, since the request is at the start and the answer at the end."""
    if _size(run) <= free_bytes:
        return run
    first = _prefix_that_fits(run, free_bytes // 3)
    last = _prefix_that_fits(run[::-1], free_bytes - _size(first))[::-1]
    return [*first, *_left_out(len(run) - len(first) - len(last)), *last]


def _prefix_that_fits(entries: list[Entry], free_bytes: int) -> list[Entry]:
    totals = itertools.accumulate(_size([entry]) for entry in entries)
    return entries[: len(list(itertools.takewhile(lambda total: total <= free_bytes, totals)))]


def _left_out(count: int) -> list[Entry]:
    return [{"left_out": count}] if count else []


def _size(entries: Iterable[Entry]) -> int:
    return sum(len(orjson.dumps(entry)) + 1 for entry in entries)


def _step_number(given: object) -> int:
    """Return the step number that the judge gave. Anything else is 0, which no step has."""
    digits = str(given).removesuffix(".0")
    return int(digits) if digits.isdecimal() and len(digits) < 10 else 0


def _doubt(breach: Breach, excerpt: JudgeExcerpt) -> str | None:
    """Return why the excerpt does not support this violation, or None if it does."""
    other = breach.conflicts_with
    if not excerpt.has_step(breach.step):
        return "the judge named a step that it was not shown"
    if not excerpt.agent_said(breach.quote, breach.step):
        return "the judge quoted what the agent did not say at that step"
    if breach.rule == SELF_CONTRADICTION:
        if (
            not other
            or not excerpt.agent_said(other)
            or _normalized(other) == _normalized(breach.quote)
        ):
            return "the judge quoted no other words of the agent's that were contradicted"
    elif other and not excerpt.anyone_said(other):
        return "the judge quoted what nobody said"
    return None


def _whole_conversations(warehouse: Warehouse, trace_ids: Collection[str]) -> dict[str, Trace]:
    """Return these traces and all others of their conversations, by id."""
    keys = {
        row["conversation_key"] for row in look_up(warehouse, "index", "trace_id", trace_ids)
    } - {None}
    others = (row["trace_id"] for row in look_up(warehouse, "index", "conversation_key", keys))
    traces: dict[str, Trace] = {}
    load_traces(warehouse, locate_traces(warehouse, {*trace_ids, *others}), traces)
    return traces
