"""The model that writes for the user, and what a varied conversation must keep to be fair."""

import asyncio
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import orjson

from shadowloop.formats.values import leaves
from shadowloop.records.errors import InputError
from shadowloop.records.privacy import MASK
from shadowloop.records.settings import compiled
from shadowloop.rules.assertions.preconditions import is_agreement
from shadowloop.rules.prices import PriceList
from shadowloop.server.candidates.model_client import ModelAnswer, ModelClient, object_schema
from shadowloop.server.config.root import AgentConfig
from shadowloop.server.facts.suites import NamedCall, SuiteCase
from shadowloop.server.ingest.masking import masker_for
from shadowloop.server.replay.scenarios import ScenarioContext, UserUnavailable

# Thai, Lao, Myanmar, Khmer, kana and ideographs, which are written without spaces.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_SPACED = rf"[^\W{UNSPACED}]"
_TOKEN = re.compile(rf"[#$€£¥₹@+-]?{_SPACED}+(?:[-.,:/@+?=&]+{_SPACED}+)*%?")
_CODED = re.compile(r"[\d@_/]|\w\.\w\w")
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
_MAX_WORDS_OF_A_VALUE = 8  # more is prose, such as a summary for a handoff
_MAX_LETTERS_OF_A_BARE_ANSWER = 12
_SHORTEST_IDENTIFIER = 3


class Essentials:
    """Those of one of the user's messages."""

    def __init__(self, case: SuiteCase, place: int, agent: AgentConfig) -> None:
        turn = case.turns[place]
        self.message = turn.user
        self.leads_to_write = any(call.effect == "write" for call in turn.calls)
        self._agreements = [rule.agrees for rule in agent.assertions.confirmation if rule.agrees]
        found = [*_coded(self.message), *MASK.finditer(self.message)]
        folded = self.message.casefold()
        for value in _used_values(case):
            if value.casefold() in folded:  # to compile a pattern for each value is slow
                found += _whole(value).finditer(self.message)
        self.spans = sorted({each.span() for each in found})

    @property
    def values(self) -> list[str]:
        return list(dict.fromkeys(self.message[start:end] for start, end in self.spans))

    @property
    def is_bare(self) -> bool:
        """A yes, a no or some values, with next to nothing around them, in any language."""
        kept = {place for start, end in self.spans for place in range(start, end)}
        rest = "".join(each for place, each in enumerate(self.message) if place not in kept)
        letters = sum(map(_weight, rest))
        return letters <= _MAX_LETTERS_OF_A_BARE_ANSWER and len(re.findall(r"\s\w", rest)) < 2

    def lost_in(self, text: str) -> list[str]:
        return [value for value in self.values if not holds(text, value)]

    def agreement_in(self, text: str) -> list[bool]:
        """As the confirmation assertions read it, which would else blame the candidate."""
        own = (compiled(each, any_case=True).is_in(text) for each in self._agreements)
        return [is_agreement(text), *own]


def holds(text: str, value: str) -> bool:
    return _whole(value).search(text) is not None


def identifiers_in(calls: Iterable[NamedCall]) -> list[str]:
    """Without a leading sign, which people leave out of "#W17"."""
    tokens = (token[0] for text in _texts(calls) for token in _coded(text))
    bare = (token.lstrip("#$€£¥₹@+-") for token in tokens)
    return sorted({each for each in bare if len(each) >= _SHORTEST_IDENTIFIER})


def numbers_in(text: str) -> set[str]:
    """Without their separators, and without cents of zero."""
    return {re.sub(r"[.,]00$|\D", "", number) for number in _NUMBER.findall(text)}


def is_letter(character: str) -> bool:
    """Vowel signs and accents are marks to Unicode."""
    return unicodedata.category(character)[0] in "LM"


def _weight(character: str) -> int:
    return is_letter(character) * (2 if unicodedata.east_asian_width(character) == "W" else 1)


def _coded(text: str) -> Iterator[re.Match[str]]:
    """Numbers, amounts, dates, identifiers and addresses."""
    return (token for token in _TOKEN.finditer(text) if _CODED.search(token[0]))


def _texts(calls: Iterable[NamedCall]) -> list[str]:
    values = (value for call in calls for _, value in leaves(call.arguments_text))
    texts = (value.strip() for value in values if isinstance(value, str))
    return [text for text in texts if 0 < len(text.split()) <= _MAX_WORDS_OF_A_VALUE]


def _used_values(case: SuiteCase) -> set[str]:
    """With each name in them: the user may have given "Ann Rossi" as "Rossi, Ann"."""
    texts = [text.replace("_", " ").strip() for text in _texts(case.calls)]
    names = [word for text in texts for word in re.findall(r"\w{3,}", text) if word[0].isupper()]
    return {text for text in (*texts, *names) if len(text) > 1}


def _whole(value: str) -> re.Pattern[str]:
    """A short value in capitals is a code: the state "IN" is not the word "in"."""
    is_code = len(value) <= 3 and value.isupper()
    # Korean joins its particles to the word before.
    pattern = rf"(?<!{_SPACED}){re.escape(value)}(?![^\W{UNSPACED}\uac00-\ud7a3]|[.,]\d)"
    return re.compile(pattern, 0 if is_code else re.IGNORECASE)


def stretched(case: SuiteCase, turns: int) -> SuiteCase:
    """The limits as they would be at the recorded rates, over as many as `turns`.

    Each turn is sent all before it, so cost grows with the square. One turn may now have the
    work of them all, or a context that is so many times longer.
    """
    criteria, recorded = case.criteria, len(case.turns)
    longer = max(turns / recorded, 1.0)
    cost, seconds = criteria.max_cost_usd, criteria.max_turn_seconds
    limits = {
        "max_cost_usd": cost and cost * longer**2,
        "max_turn_seconds": seconds and seconds * max(longer, recorded),
    }
    return case.model_copy(update={"criteria": criteria.model_copy(update=limits)})


_TRIES = 3
_MAX_FAILURES_RUNNING = 5  # before the model is taken to be down, and is asked no more
_VERDICT = {"reason": {"type": "string"}, "is_faithful": {"type": "boolean"}}
_VERDICT_FORM = '\nAnswer with JSON alone: {"reason": "one sentence", "is_faithful": true or false}'


@dataclass(frozen=True, slots=True)
class UserModelTask:
    """`answer` has the schema of each property, "message" among them.

    `review` instructs a second call, which sees the material and the answer as "draft".
    """

    instructions: str
    answer: Mapping[str, Any]
    review: str


@dataclass(frozen=True, slots=True)
class UserModelReply:
    """With an `objection`, every try was refused, and this is the last."""

    answer: Mapping[str, Any]
    objection: str | None
    charged_usd: float
    is_estimate: bool


class UserModel:
    def __init__(self, setup: ScenarioContext, kind: str) -> None:
        model, prices = setup.agent.replay.stress.model, PriceList(setup.warehouse.config.prices)
        if model is None:
            raise InputError(
                f'the condition "{kind}" needs a model to write for the user; add '
                f'[agents.{setup.suite.agent}.replay.stress.model] with model = "NAME"'
            )
        self._model = model
        self._mask = masker_for(setup.warehouse.config.privacy).text
        self._reviews = setup.agent.replay.stress.review
        self._client = ModelClient(model, prices, setup.budget)
        self._places = asyncio.Semaphore(model.concurrency)
        self._failures_running: list[str] = []
        setup.closing.push_async_callback(self._client.close)

    def digest(self, task: UserModelTask, *more: str) -> str:
        return self._model.digest(task.instructions, task.review if self._reviews else "", *more)

    async def write(
        self,
        task: UserModelTask,
        material: Mapping[str, object],
        objection_to: Callable[[Mapping[str, Any]], str | None],
    ) -> UserModelReply:
        charges: list[ModelAnswer] = []
        objection: str | None = None
        for _ in range(_TRIES):
            again = {"fault_of_your_last_try": objection} if objection else {}
            written = await self._ask(
                task.instructions, {**material, **again}, task.answer, charges
            )
            if not isinstance(written.get("message"), str):
                objection = 'the answer is no JSON object with a "message"'
                continue
            objection = objection_to(written) or await self._review(
                task, {**material, "draft": written}, charges
            )
            if not objection:
                break
        if not isinstance(written.get("message"), str):
            raise UserUnavailable(str(objection), *_total(charges))
        return UserModelReply(written, objection, *_total(charges))

    async def _review(
        self, task: UserModelTask, material: Mapping[str, object], charges: list[ModelAnswer]
    ) -> str | None:
        """For what no rule can see, such as a "not" that was dropped."""
        if not self._reviews:
            return None
        verdict = await self._ask(task.review + _VERDICT_FORM, material, _VERDICT, charges)
        if not isinstance(verdict.get("is_faithful"), bool):
            raise UserUnavailable(
                'its review is no JSON object with "is_faithful"', *_total(charges)
            )
        if verdict["is_faithful"]:
            return None
        return f"a review refused it: {self._mask(str(verdict.get('reason', '')))}"

    async def _ask(
        self,
        instructions: str,
        material: Mapping[str, object],
        properties: Mapping[str, Any],
        charges: list[ModelAnswer],
    ) -> Mapping[str, Any]:
        """`material` is sent as JSON, so that no text in it can pass for an instruction's end."""
        messages = [
            {"role": "system", "content": instructions},
            {"role": "user", "content": orjson.dumps(material).decode()},
        ]
        async with self._places:
            if len(self._failures_running) >= _MAX_FAILURES_RUNNING:
                raise UserUnavailable(self._failures_running[-1], *_total(charges))
            answer = await self._client.ask(messages, object_schema(properties))
        charges.append(answer)
        if answer.result != "answered":
            self._failures_running.append(self._mask(answer.text))
            raise UserUnavailable(self._failures_running[-1], *_total(charges))
        self._failures_running.clear()
        return answer.as_object()


def _total(answers: list[ModelAnswer]) -> tuple[float, bool]:
    """Return what the answers were charged, and whether that is an estimate."""
    return sum(each.charged_usd for each in answers), any(each.is_estimate for each in answers)
