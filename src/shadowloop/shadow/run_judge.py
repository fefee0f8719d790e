"""Ask a judge whether a run kept the rules that only a model can apply."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from shadowloop.analytics.queries import Row
from shadowloop.assembly.assembler import look_up, places_of
from shadowloop.assembly.conversations import settle
from shadowloop.assembly.derived import Derived, Progress
from shadowloop.assembly.judged_runs import standing_verdict, verdict_key
from shadowloop.assembly.traces import Trace, load_traces
from shadowloop.records.judged_rules import JudgedRules
from shadowloop.records.messages import CHARACTERS_PER_TOKEN
from shadowloop.records.outcomes import Breach, RunVerdict
from shadowloop.records.runs import Run
from shadowloop.records.words import counted
from shadowloop.shadow.excerpt import Excerpt, excerpt_of
from shadowloop.shadow.judge_worker import JudgeWorker
from shadowloop.shadow.model_client import LIKELY_OUTPUT_TOKENS, Answer, without_verdict
from shadowloop.shadow.pairings import why_left_out
from shadowloop.shadow.rule_answers import answer_schema, read_verdicts
from shadowloop.store.committer import Committer


class _Work(NamedTuple):
    run: Run
    excerpt: Excerpt
    was_tried: bool


class RunJudge(JudgeWorker[_Work]):
    subject = "runs"
    _TITLE = "the judged assertions"
    _TABLE = "assertions", "judged"
    _PENDING = "unjudged_runs", "judged_runs"

    def __init__(
        self,
        derived: Derived,
        committer: Committer,
        agent: str,
        rules: JudgedRules,
        unsettled: Collection[str] = (),
    ) -> None:
        super().__init__(derived, committer, agent, {None: rules}, rules.identity, unsettled)
        self._judge = rules

    def watched(self, progress: Progress) -> object:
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
        traces = _whole_conversations(self._derived, {row["trace_id"] for row in pending})
        runs = {run.run_id: run for trace in traces.values() for run in trace.runs}
        settings = settle(list(runs.values()), self._derived.config)
        most_bytes = self._judge.max_transcript_tokens * CHARACTERS_PER_TOKEN
        work = []
        for run in filter(None, (runs.get(row["run_id"]) for row in pending)):
            known = standing_verdict(run, traces[run.trace_id].run_verdicts, self._judge)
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
        output_tokens = len(rules) * LIKELY_OUTPUT_TOKENS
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

    def _read(self, answer: Answer, excerpt: Excerpt) -> dict[str, Any]:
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


def _whole_conversations(derived: Derived, trace_ids: Collection[str]) -> dict[str, Trace]:
    keys = {row["conversation_key"] for row in look_up(derived, "index", "trace_id", trace_ids)} - {
        None
    }
    others = (row["trace_id"] for row in look_up(derived, "index", "conversation_key", keys))
    traces: dict[str, Trace] = {}
    load_traces(derived, places_of(derived, {*trace_ids, *others}), traces)
    return traces
