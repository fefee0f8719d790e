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
_MAX_WORDS_OF_A_VALUE = 8  # More is prose, such as a summary for a handoff.
_MAX_LETTERS_OF_A_BARE_ANSWER = 12
_MIN_IDENTIFIER_LENGTH = 3

_MAX_ATTEMPTS = 3
_MAX_CONSECUTIVE_FAILURES = 5  # After so many, the model is taken to be down.
_VERDICT = {"reason": {"type": "string"}, "is_faithful": {"type": "boolean"}}
_VERDICT_FORM = '\nAnswer with JSON alone: {"reason": "one sentence", "is_faithful": true or false}'


class MessageEssentials:
    """The parts of one user message that a variation must keep.

    Those are its numbers and identifiers, the values that the agent's calls used, and whether it
    agrees to something. `spans` holds the start and end of each value in the message.
    """

    def __init__(self, case: SuiteCase, index: int, agent: AgentConfig) -> None:
        turn = case.turns[index]
        self.message = turn.user
        self.leads_to_write = any(call.effect == "write" for call in turn.calls)
        self._agreements = [rule.agrees for rule in agent.assertions.confirmation if rule.agrees]
        found = [*_coded_tokens(self.message), *MASK.finditer(self.message)]
        folded = self.message.casefold()
        for value in _used_values(case):
            if value.casefold() in folded:  # Compiling a pattern for every value is slow.
                found += _whole_word_pattern(value).finditer(self.message)
        self.spans = sorted({match.span() for match in found})

    @property
    def values(self) -> list[str]:
        return list(dict.fromkeys(self.message[start:end] for start, end in self.spans))

    @property
    def is_bare(self) -> bool:
        """Whether it is a yes, a no or some values with almost nothing else, in any language."""
        kept = {index for start, end in self.spans for index in range(start, end)}
        rest = "".join(
            character for index, character in enumerate(self.message) if index not in kept
        )
        letters = sum(map(_letter_weight, rest))
        return letters <= _MAX_LETTERS_OF_A_BARE_ANSWER and len(re.findall(r"\s\w", rest)) < 2

    def missing_from(self, text: str) -> list[str]:
        """Return the values that the text does not contain."""
        return [value for value in self.values if not contains_value(text, value)]

    def agreement_in(self, text: str) -> list[bool]:
        """Return whether the text agrees, by the built-in rule and by each confirmation assertion.

        A variation must not change this, or those assertions would blame the candidate.
        """
        custom = (compiled(pattern, any_case=True).is_in(text) for pattern in self._agreements)
        return [is_agreement(text), *custom]


def contains_value(text: str, value: str) -> bool:
    """Return whether the text has this value as a whole word."""
    return _whole_word_pattern(value).search(text) is not None


def identifiers_in(calls: Iterable[NamedCall]) -> list[str]:
    """Return the identifiers in the calls' arguments, without signs such as the "#" of "#W17"."""
    tokens = (token[0] for text in _argument_texts(calls) for token in _coded_tokens(text))
    bare = (token.lstrip("#$€£¥₹@+-") for token in tokens)
    return sorted({token for token in bare if len(token) >= _MIN_IDENTIFIER_LENGTH})


def numbers_in(text: str) -> set[str]:
    """Return the numbers in a text, without their separators and without cents of zero."""
    return {re.sub(r"[.,]00$|\D", "", number) for number in _NUMBER.findall(text)}


def is_letter(character: str) -> bool:
    """Return whether it is a letter, or a vowel sign or accent, which Unicode calls a mark."""
    return unicodedata.category(character)[0] in "LM"


def stretched(case: SuiteCase, turns: int) -> SuiteCase:
    """Return the case with its limits scaled to a conversation of `turns` turns.

    Each turn is sent all before it, so cost grows with the square. One turn may now have the
    work of them all, or a context that is so many times longer.
    """
    criteria, recorded = case.criteria, len(case.turns)
    factor = max(turns / recorded, 1.0)
    cost, seconds = criteria.max_cost_usd, criteria.max_turn_seconds
    limits = {
        "max_cost_usd": cost and cost * factor**2,
        "max_turn_seconds": seconds and seconds * max(factor, recorded),
    }
    return case.model_copy(update={"criteria": criteria.model_copy(update=limits)})


@dataclass(frozen=True, slots=True)
class UserModelTask:
    """One kind of writing that the user model is asked for."""

    instructions: str
    answer: Mapping[str, Any]
    """The schema of each property of the answer, "message" among them."""
    review: str
    """The instructions for a second call, which sees the material and the answer as "draft"."""


@dataclass(frozen=True, slots=True)
class UserModelReply:
    """What the user model wrote, and the cost of all its attempts."""

    answer: Mapping[str, Any]
    objection: str | None
    """If every attempt was refused, why the last one was. `answer` is then that attempt."""
    charged_usd: float
    is_estimate: bool


class UserModel:
    """The model that writes the user's messages. Raises `InputError` if none is configured."""

    def __init__(self, context: ScenarioContext, kind: str) -> None:
        model, prices = (
            context.agent.replay.stress.model,
            PriceList(context.warehouse.config.prices),
        )
        if model is None:
            raise InputError(
                f'the condition "{kind}" needs a model to write for the user; add '
                f'[agents.{context.suite.agent}.replay.stress.model] with model = "NAME"'
            )
        self._model = model
        self._mask = masker_for(context.warehouse.config.privacy).text
        self._reviews = context.agent.replay.stress.review
        self._client = ModelClient(model, prices, context.budget)
        self._slots = asyncio.Semaphore(model.concurrency)
        self._consecutive_failures: list[str] = []
        context.exit_stack.push_async_callback(self._client.close)

    def digest(self, task: UserModelTask, *more: str) -> str:
        """Return an id that changes with the model and its instructions."""
        return self._model.digest(task.instructions, task.review if self._reviews else "", *more)

    async def write(
        self,
        task: UserModelTask,
        material: Mapping[str, object],
        rejection_reason: Callable[[Mapping[str, Any]], str | None],
    ) -> UserModelReply:
        """Have the model write a message, and try again while there is an objection to it.

        Raises `UserUnavailable` if the model gives no usable answer.

        Args:
            material: What the model is shown, as JSON.
            rejection_reason: Returns what is wrong with an answer, or None.
        """
        charges: list[ModelAnswer] = []
        objection: str | None = None
        for _ in range(_MAX_ATTEMPTS):
            feedback = {"fault_of_your_last_try": objection} if objection else {}
            written = await self._ask(
                task.instructions, {**material, **feedback}, task.answer, charges
            )
            if not isinstance(written.get("message"), str):
                objection = 'the answer is no JSON object with a "message"'
                continue
            objection = rejection_reason(written) or await self._review(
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
        """Return the model's objection to a draft, for faults no rule sees, like a lost "not"."""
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
        """Return the model's answer as a JSON object.

        `material` is sent as JSON, so that no text in it can pass for an instruction's end.
        """
        messages = [
            {"role": "system", "content": instructions},
            {"role": "user", "content": orjson.dumps(material).decode()},
        ]
        async with self._slots:
            if len(self._consecutive_failures) >= _MAX_CONSECUTIVE_FAILURES:
                raise UserUnavailable(self._consecutive_failures[-1], *_total(charges))
            answer = await self._client.ask(messages, object_schema(properties))
        charges.append(answer)
        if answer.result != "answered":
            self._consecutive_failures.append(self._mask(answer.text))
            raise UserUnavailable(self._consecutive_failures[-1], *_total(charges))
        self._consecutive_failures.clear()
        return answer.as_object()


def _letter_weight(character: str) -> int:
    return is_letter(character) * (2 if unicodedata.east_asian_width(character) == "W" else 1)


def _coded_tokens(text: str) -> Iterator[re.Match[str]]:
    """Yield the numbers, amounts, dates, identifiers and addresses in a text."""
    return (token for token in _TOKEN.finditer(text) if _CODED.search(token[0]))


def _argument_texts(calls: Iterable[NamedCall]) -> list[str]:
    values = (value for call in calls for _, value in leaves(call.arguments_text))
    texts = (value.strip() for value in values if isinstance(value, str))
    return [text for text in texts if 0 < len(text.split()) <= _MAX_WORDS_OF_A_VALUE]


def _used_values(case: SuiteCase) -> set[str]:
    """Return the values in the case's tool calls, and each name in them.

    The names are listed apart because the user may have given "Ann Rossi" as "Rossi, Ann".
    """
    texts = [text.replace("_", " ").strip() for text in _argument_texts(case.calls)]
    names = [word for text in texts for word in re.findall(r"\w{3,}", text) if word[0].isupper()]
    return {text for text in (*texts, *names) if len(text) > 1}


def _whole_word_pattern(value: str) -> re.Pattern[str]:
    """Return a pattern for the value as a whole word, in any case unless it is a code.

    A short value in capitals is a code: the state "IN" is not the word "in".
    """
    is_code = len(value) <= 3 and value.isupper()
    # Korean joins its particles to the word before.
    pattern = rf"(?<!{_SPACED}){re.escape(value)}(?![^\W{UNSPACED}\uac00-\ud7a3]|[.,]\d)"
    return re.compile(pattern, 0 if is_code else re.IGNORECASE)


def _total(answers: list[ModelAnswer]) -> tuple[float, bool]:
    """Return what the answers were charged, and whether that is an estimate."""
    return sum(answer.charged_usd for answer in answers), any(
        answer.is_estimate for answer in answers
    )
