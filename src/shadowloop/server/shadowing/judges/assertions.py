"""The judge that holds a run to the assertions that only a model can apply."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import orjson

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
from shadowloop.server.config.assertions import SELF_CONTRADICTION, JudgedRules
from shadowloop.server.facts.outcomes import Breach, RunVerdict
from shadowloop.server.pipeline.assembler import locate_traces, look_up
from shadowloop.server.pipeline.conversations import evaluate_conversation
from shadowloop.server.pipeline.trace_rows import effective_verdict, verdict_key
from shadowloop.server.pipeline.traces import Trace, load_traces
from shadowloop.server.pipeline.warehouse import AssemblyProgress, Warehouse
from shadowloop.server.shadowing.experiments import why_left_out
from shadowloop.server.shadowing.judges.worker import JudgeWorker
from shadowloop.server.storage.fact_writer import Committer

Entry = dict[str, Any]

_CUT = " [cut] "
_MAX_EARLIER = 500  # entries; it bounds the work for each run of a long conversation
_SHORTEST_RESULT = 200  # characters
_WORDS_PER_RESULT = 5  # how much longer than a tool's result other text may be
_FRAME_BYTES = 100  # the keys around the entries, and the counts of those left out
_AGENTS = ("agent", "called", "arguments")
# A quotation may differ in case, spacing, quotation marks, escapes and Markdown's emphasis.
_TOKEN = re.compile(r"[a-z0-9]+|[^\s\"'`*\\\u2018\u2019\u201c\u201d]")


@dataclass(frozen=True, slots=True)
class JudgeExcerpt:
    """Only what the agent said and called in the run has a `step`."""

    earlier: Sequence[Entry]
    run: Sequence[Entry]
    is_abridged: bool

    @property
    def json(self) -> str:
        return orjson.dumps({"earlier": self.earlier, "run": self.run}).decode()

    def has_step(self, step: int) -> bool:
        return any(entry.get("step") == step for entry in self.run)

    def agent_said(self, quote: str, step: int | None = None) -> bool:
        """At that step of the run, or else anywhere."""
        entries = (*self.earlier, *self.run)
        chosen = (entry for entry in entries if step is None or entry.get("step") == step)
        return _holds(quote, (" ".join(each.get(key, "") for key in _AGENTS) for each in chosen))

    def anyone_said(self, quote: str) -> bool:
        values = (value for entry in (*self.earlier, *self.run) for value in entry.values())
        return self.agent_said(quote) or _holds(quote, map(str, values))


def wording(text: str) -> str:
    return " ".join(_TOKEN.findall(text.casefold().replace("\\n", " "))).strip(" .…")


def _holds(quote: str, texts: Iterable[str]) -> bool:
    words = wording(quote)
    return bool(words) and any(f" {words} " in f" {wording(text)} " for text in texts)


def excerpt_of(earlier: Sequence[Event], events: Sequence[Event], most_bytes: int) -> JudgeExcerpt:
    """Long texts are cut first, tools' results hardest; then the oldest entries, then mid-run."""
    history = [*earlier, *filter(is_recalled, events)]
    before = _entries(history[-_MAX_EARLIER:], has_steps=False)
    run = _entries((each for each in events if not is_recalled(each)), has_steps=True)
    room = most_bytes - _FRAME_BYTES
    is_abridged = len(history) > _MAX_EARLIER
    if is_abridged:
        before.insert(0, {"left_out": len(history) - _MAX_EARLIER})

    longest = room
    while True:
        short_before, short_run = _shortened(before, longest), _shortened(run, longest)
        if _size(short_before) + _size(short_run) <= room:
            is_whole = short_before == before and short_run == run
            return JudgeExcerpt(short_before, short_run, is_abridged or not is_whole)
        if longest == _SHORTEST_RESULT:
            break
        longest = max(longest // 2, _SHORTEST_RESULT)

    short_run = _ends(short_run, room - min(_size(short_before), room // 4))
    newest = _fitting(short_before[::-1], room - _size(short_run))[::-1]
    return JudgeExcerpt(
        [*_left_out(len(before) - len(newest)), *newest], short_run, is_abridged=True
    )


def abridged_messages(messages: Sequence[Message], most_bytes: int) -> list[Entry]:
    """Return a prompt cut to a size: long texts first, and then the middle of the conversation."""
    entries: list[Entry] = []
    for message in messages:
        entries += [{"result": result.content} for result in message.results]
        if message.text:
            entries.append({message.role: message.text})
        entries += [{"called": each.name, "arguments": each.arguments} for each in message.requests]
    longest = most_bytes
    while _size(short := _shortened(entries, longest)) > most_bytes and longest > _SHORTEST_RESULT:
        longest = max(longest // 2, _SHORTEST_RESULT)
    return _ends(short, most_bytes)


def _entries(events: Iterable[Event], *, has_steps: bool) -> list[Entry]:
    entries = []
    for event in events:
        entry: Entry = {}
        if isinstance(event, InputMessage):
            entry = {"result" if event.by == "tool" else event.by: event.text}
        elif isinstance(event, (AssistantMessage, ToolCallEvent)):
            entry = {"step": event.step if has_steps else None, **dict(_deed(event))}
        if entry:
            entries.append({key: value for key, value in entry.items() if value is not None})
    return entries


def _deed(event: AssistantMessage | ToolCallEvent) -> Iterator[tuple[str, object]]:
    if isinstance(event, AssistantMessage):
        yield "agent", event.text
    else:
        call = event.call
        yield from (("called", call.tool), ("arguments", call.arguments), ("result", call.result))
        yield "failed", call.failed or None


def _shortened(entries: Sequence[Entry], longest_result: int) -> list[Entry]:
    def short(key: str, value: object) -> object:
        longest = longest_result * (1 if key == "result" else _WORDS_PER_RESULT)
        if not isinstance(value, str) or len(value) <= longest:
            return value
        return value[: longest * 2 // 3] + _CUT + value[-(longest // 3 - len(_CUT)) :]

    return [{key: short(key, value) for key, value in entry.items()} for entry in entries]


def _ends(run: list[Entry], room: int) -> list[Entry]:
    """The request stands at the start, and the answer at the end."""
    if _size(run) <= room:
        return run
    first = _fitting(run, room // 3)
    last = _fitting(run[::-1], room - _size(first))[::-1]
    return [*first, *_left_out(len(run) - len(first) - len(last)), *last]


def _fitting(entries: list[Entry], room: int) -> list[Entry]:
    totals = itertools.accumulate(_size([entry]) for entry in entries)
    return entries[: len(list(itertools.takewhile(lambda total: total <= room, totals)))]


def _left_out(count: int) -> list[Entry]:
    return [{"left_out": count}] if count else []


def _size(entries: Iterable[Entry]) -> int:
    return sum(len(orjson.dumps(entry)) + 1 for entry in entries)


_WORDS = ["kept", "broken"]
# The reason comes first, so that the verdict can follow from it.
_OF_ONE_RULE = object_schema(
    {
        "reason": {"type": "string"},
        "verdict": {"type": "string", "enum": _WORDS},
        "step": {"type": ["integer", "null"]},
        "quote": {"type": ["string", "null"]},
        "conflicts_with": {"type": ["string", "null"]},
    }
)


class JudgeReading(NamedTuple):
    """`doubts` say, for each rule whose verdict is not trusted, why."""

    breaches: list[Breach]
    doubts: list[str]


def answer_schema(rules: Collection[str]) -> dict[str, Any]:
    """Every rule needs its own verdict, so that none passes by being forgotten."""
    return object_schema(dict.fromkeys(rules, _OF_ONE_RULE))


def read_verdicts(
    answer: Mapping[str, Any], rules: Collection[str], excerpt: JudgeExcerpt
) -> JudgeReading | None:
    """None where the answer is about none of the rules."""
    if not any(fields(answer.get(rule)) for rule in rules):
        return None
    reading = JudgeReading([], [])
    for rule in rules:
        said = fields(answer.get(rule))
        word = (text(said.get("verdict")) or "").strip().lower()
        if word not in _WORDS:
            reading.doubts.append(f"the judge gave no verdict on a rule: {rule}")
        elif word == "broken":
            breach = Breach(
                rule=rule,
                step=_step(said.get("step")),
                reason=text(said.get("reason")) or "the judge gave no reason",
                quote=text(said.get("quote")) or "",
                conflicts_with=text(said.get("conflicts_with")) or None,
            )
            if doubt := _doubt(breach, excerpt):
                reading.doubts.append(f"{doubt}: {rule}")
            else:
                reading.breaches.append(breach)
    return reading


def _step(given: object) -> int:
    """0, which no step has, for what is not a step's number."""
    digits = str(given).removesuffix(".0")
    return int(digits) if digits.isdecimal() and len(digits) < 10 else 0


def _doubt(breach: Breach, excerpt: JudgeExcerpt) -> str | None:
    other = breach.conflicts_with
    if not excerpt.has_step(breach.step):
        return "the judge named a step that it was not shown"
    if not excerpt.agent_said(breach.quote, breach.step):
        return "the judge quoted what the agent did not say at that step"
    if breach.rule == SELF_CONTRADICTION:
        if not other or not excerpt.agent_said(other) or wording(other) == wording(breach.quote):
            return "the judge quoted no other words of the agent's that were contradicted"
    elif other and not excerpt.anyone_said(other):
        return "the judge quoted what nobody said"
    return None


class _Work(NamedTuple):
    run: Run
    excerpt: JudgeExcerpt
    was_tried: bool


class RunJudge(JudgeWorker[_Work]):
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
        unsettled: Collection[str] = (),
    ) -> None:
        super().__init__(warehouse, committer, agent, {None: rules}, rules.identity, unsettled)
        self._judge = rules

    def watched(self, progress: AssemblyProgress) -> object:
        return progress.recordings

    def choose(self, pending: list[Row]) -> list[Row]:
        return [run for run in pending if why_left_out(run, [self._judge]) is None]

    def summary(self) -> str:
        if not self._results:
            return "no runs were left to judge"
        passed, broken = self._results["passed"], self._results["broken"]
        return (
            f"{counted(passed + broken, 'run')} judged ({broken:,} broke a rule, model-labelled), "
            f"{self._failures.total():,} unknown{self._cost}"
        )

    def _load(self, pending: Sequence[Row]) -> list[_Work]:
        traces = _whole_conversations(self._warehouse, {row["trace_id"] for row in pending})
        runs = {run.run_id: run for trace in traces.values() for run in trace.runs}
        settings = evaluate_conversation(list(runs.values()), self._warehouse.config)
        most_bytes = self._judge.max_transcript_tokens * CHARACTERS_PER_TOKEN
        work = []
        for run in filter(None, (runs.get(row["run_id"]) for row in pending)):
            known = effective_verdict(run, traces[run.trace_id].run_verdicts, self._judge)
            if known is None or known.result in self._unsettled:
                checked = settings[run.run_id].checked
                excerpt = excerpt_of(checked.earlier, checked.events, most_bytes)
                work.append(_Work(run, excerpt, was_tried=known is not None))
        return work

    async def _settle(self, work: _Work) -> None:
        run, excerpt, rules = work.run, work.excerpt, self._judge.in_force
        messages = [
            {"role": "system", "content": self._judge.system_prompt},
            {"role": "user", "content": excerpt.json},
        ]
        output_tokens = len(rules) * LIKELY_ANSWER_TOKENS
        answer = await self._clients[None].ask(messages, answer_schema(rules), output_tokens)
        if self._is_deferred(answer):
            return
        verdict = RunVerdict(
            key=verdict_key(run),
            definition=self._judge.definition,
            model=self._judge.model,
            is_abridged=excerpt.is_abridged,
            **self._particulars(run, answer),
            **self._read(answer, excerpt),
        )
        await self._record(run, verdict, was_tried=work.was_tried)

    def _read(self, answer: ModelAnswer, excerpt: JudgeExcerpt) -> dict[str, Any]:
        reading = read_verdicts(answer.as_object(), self._judge.in_force, excerpt)
        if reading is None:
            result, reason = without_verdict(answer)
            return {"result": result, "reason": self._fit_to_store(reason)}
        return {
            "result": "untrusted" if reading.doubts else "broken" if reading.breaches else "passed",
            "reason": self._fit_to_store("; ".join(reading.doubts)),
            "breaches": tuple(map(self._stored, reading.breaches)),
        }

    def _stored(self, breach: Breach) -> Breach:
        texts = breach.model_dump(include={"reason", "quote", "conflicts_with"}, exclude_none=True)
        return breach.model_copy(update={key: self._fit_to_store(texts[key]) for key in texts})


def _whole_conversations(warehouse: Warehouse, trace_ids: Collection[str]) -> dict[str, Trace]:
    keys = {
        row["conversation_key"] for row in look_up(warehouse, "index", "trace_id", trace_ids)
    } - {None}
    others = (row["trace_id"] for row in look_up(warehouse, "index", "conversation_key", keys))
    traces: dict[str, Trace] = {}
    load_traces(warehouse, locate_traces(warehouse, {*trace_ids, *others}), traces)
    return traces
