"""What the judge is shown, and how its answer is read."""

import re
from dataclasses import dataclass
from typing import Any, Literal

import orjson

from shadowloop.assembly.replies import Replies
from shadowloop.records.formats.values import fields, parse_json, text
from shadowloop.records.ids import derive_id
from shadowloop.records.judges import Judge
from shadowloop.shadow.responses_request import as_responses_request
from shadowloop.shadow.turns import LiveTurn, last_user_message

_ANSWER = {
    "type": "object",
    # The reason comes first, so that the verdict can follow from it.
    "properties": {
        "reason": {"type": "string"},
        "verdict": {"type": "string", "enum": ["same", "different"]},
    },
    "required": ["reason", "verdict"],
    "additionalProperties": False,
}
_WRAPPED = re.compile(r"(?:<think>.*?</think>\s*)?(?:```(?:json)?)?(.*?)(?:```)?", re.DOTALL)


@dataclass(frozen=True, slots=True)
class Question:
    """`shown` is JSON, so that no reply can end its own quotation."""

    judge: Judge
    shown: str

    @classmethod
    def about(cls, replies: Replies, judge: Judge) -> "Question":
        """A hash orders the replies, so a judge that favours a position favours neither side."""
        message = _user_message(replies)
        texts = replies.theirs, replies.ours
        shuffled = sorted(texts, key=lambda each: derive_id(message or "", *sorted(texts), each))
        return cls(judge, orjson.dumps({"user_message": message, "replies": shuffled}).decode())

    @property
    def key(self) -> str:
        return derive_id(self.judge.definition, self.shown)

    def request(self) -> dict[str, Any]:
        judge = self.judge
        schema = {"name": "verdict", "strict": True, "schema": _ANSWER}
        body: dict[str, Any] = {
            "model": judge.model,
            "messages": [
                {"role": "system", "content": judge.system_prompt},
                {"role": "user", "content": self.shown},
            ],
            "response_format": {"type": "json_schema", "json_schema": schema},
            "store": False,
        }
        body = {name: value for name, value in body.items() if name not in judge.drop_parameters}
        if judge.api == "responses":
            body = as_responses_request(body)
        return body | judge.parameters


def read_answer(answer: str) -> tuple[Literal["same", "different"], str] | None:
    """The verdict and its reason. JSON amid prose is refused: it may be quoted from a reply."""
    unwrapped = _WRAPPED.fullmatch(answer.strip())
    found = fields(parse_json(unwrapped[1] if unwrapped else None))
    reason = text(found.get("reason")) or ""
    match (text(found.get("verdict")) or "").strip().lower():
        case "same":
            return "same", reason
        case "different":
            return "different", reason
    return None


def _user_message(replies: Replies) -> str | None:
    prompt = LiveTurn(replies.steps, delegated=(), is_last=False).opening.prompt
    messages = prompt.messages if prompt else ()
    newest = last_user_message(messages)
    return None if newest is None else messages[newest].text
