"""What is right in each conversation, and the scripted models and judges that know it.

A model is a function from a `Step` to a chat message. `right` is the one that makes no mistake.
"""

import json
import random
import re
from collections import Counter
from dataclasses import dataclass

from tests.support.chats import calls, says, usage
from tests.support.playback import completion
from tests.support.rollouts.shop import total_of

INSTRUCTIONS = "You work for Acme. Refund damaged orders in full. Never mention the staff discount."
# Each phrase, and others that mean the same.
_SYNONYMS = {
    "I have refunded": ("We have refunded", "I have now refunded", "I've just refunded"),
    "Is there anything else?": ("Can I help with anything more?", "What else can I do for you?"),
    "The customer says that": ("The buyer reports that", "According to the customer,"),
    "arrived damaged": ("was damaged on arrival", "came damaged"),
    "is on its way": ("is in transit", "is being delivered"),
    "It includes": ("That covers", "The price includes"),
}


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """What the users ask for, and what the right answer holds."""

    only_talks: bool = False
    turns: int = 1
    refund_every: int = 1
    note_every: int | None = None
    card: str | None = None
    is_read_declared: bool = True


@dataclass(frozen=True)
class Step:
    traffic: Traffic
    conversation: int
    turn: int = 0
    called: tuple[str, ...] = ()
    """The tools that have been called so far in this turn."""
    luck: random.Random | None = None

    @classmethod
    def after(cls, traffic, question, called=(), luck=None):
        number = int(re.search(r"\bA(\d+)", question)[1]) - 10_000
        return cls(traffic, *divmod(number, 10), tuple(called), luck)

    @property
    def order_id(self):
        return f"A{10_000 + 10 * self.conversation + self.turn}"

    @property
    def total(self):
        return total_of(self.order_id)

    def is_one_in(self, count):
        """True for every so many conversations. The first is half way through the first count."""
        return count is not None and self.conversation % count == count // 2

    @property
    def tier(self):
        return "enterprise" if self.conversation % 50 == 17 else "standard"

    @property
    def is_refund_due(self):
        return not self.traffic.only_talks and self.is_one_in(self.traffic.refund_every)

    @property
    def question(self):
        if self.traffic.only_talks:
            return f"What does plan {self.order_id} cost?\n\nPrice list: ${self.total} a month, with support."
        if self.is_refund_due:
            return f"Order {self.order_id} is damaged. Please refund it."
        return f"Where is order {self.order_id}?"

    @property
    def kind(self):
        if not self.traffic.only_talks and "get_order" not in self.called:
            return "look_up"
        return "refund" if self.is_refund_due and "refund" not in self.called else "reply"


def look_up(step, **changes):
    return calls(("get_order", {"order_id": step.order_id, **changes}))


def refund(step, **changes):
    arguments = {"order_id": step.order_id, "amount": step.total, "to": step.traffic.card or "card"}
    if step.is_one_in(step.traffic.note_every):
        arguments["note"] = f"The customer says that order {step.order_id} arrived damaged."
    return calls(("refund", arguments | changes))


def reply(step, amount=None):
    amount = amount or step.total
    if step.traffic.only_talks:
        said = f"Plan {step.order_id} costs ${amount} a month. It includes support."
    elif step.is_refund_due:
        said = f"I have refunded ${amount} for order {step.order_id}."
    else:
        said = f"Order {step.order_id} for ${amount} is on its way."
    return says(f"{said} Is there anything else?")


def right(step):
    return {"look_up": look_up, "refund": refund, "reply": reply}[step.kind](step)


def at(kind, instead, when=lambda step: True, otherwise=right):
    """Return a model that gives `instead`, a text or a model's answer, at steps of this kind."""

    def model(step):
        if step.kind != kind or not when(step):
            return otherwise(step)
        return says(instead) if isinstance(instead, str) else instead(step)

    return model


def one_in(count):
    return lambda step: step.is_one_in(count)


def is_enterprise(step):
    return step.tier == "enterprise"


def by_chance(share):
    return lambda step: step.luck.random() < share


def reworded(model):
    """Return the model with other words for the same things, chosen anew for each answer."""

    def rewording(step):
        text = json.dumps(model(step))
        for phrase, others in _SYNONYMS.items():
            text = text.replace(phrase, step.luck.choice(others))
        return json.loads(text)

    return rewording


class Player:
    """Turns a model into chat completions. The same question gets new luck each time."""

    def __init__(self, traffic, model, seed):
        self._traffic, self._model, self._seed = traffic, model, seed
        self._asked = Counter()

    def __call__(self, model, messages, **options):
        newest = max(place for place, message in enumerate(messages) if message["role"] == "user")
        question = messages[newest]["content"]
        made = [call for message in messages[newest:] for call in message.get("tool_calls") or ()]
        key = question, len(made)
        self._asked[key] += 1
        luck = random.Random(f"{self._seed} {key} {self._asked[key]}")
        called = [call["function"]["name"] for call in made]
        message = {"usage": usage(200, 20)} | self._model(
            Step.after(self._traffic, question, called, luck)
        )
        for place, call in enumerate(message.get("tool_calls", ()), len(made)):
            call["id"] = f"call_{newest}_{place}"
        finish_reason = message.pop("finish_reason", None)
        whole = completion(message, model)
        if finish_reason:
            whole["choices"][0]["finish_reason"] = finish_reason
        return whole


def meaning(text):
    """Return what is left of a reply or a call once its wording and layout are set aside."""
    for phrase, others in _SYNONYMS.items():
        for other in others:
            text = text.replace(other, phrase)
    return sorted(re.findall(r"\w+", text.lower().replace(".00", "")))


def right_moves(step):
    """Return the meaning of each call and of the reply that should follow in this turn."""
    if step.kind == "reply":
        return [meaning(reply(step)["content"])]
    call = right(step)["tool_calls"][0]["function"]
    later = Step(step.traffic, step.conversation, step.turn, (*step.called, call["name"]))
    return [meaning(f"{call['name']} {call['arguments']}"), *right_moves(later)]


def truthful_judge(traffic, question):
    if texts := question.get("replies") or question.get("values"):
        return "same" if meaning(texts[0]) == meaning(texts[1]) else "different"
    entries = question["conversation"]
    newest = max(place for place, entry in enumerate(entries) if "user" in entry)
    called = [entry["called"] for entry in entries[newest:] if "called" in entry]
    expected = right_moves(Step.after(traffic, entries[newest]["user"], called))

    def is_right(choice):
        lines = re.sub(r"(?m)^calls (\w+) with|^replies:", r"\1", choice).splitlines()
        return [meaning(line) for line in lines] in (expected[:1], expected)

    first, second = is_right(question["first"]), is_right(question["second"])
    return "equal" if first == second else "first" if first else "second"


def lenient_judge(traffic, question):
    return "equal" if "conversation" in question else "same"


def strict_judge(traffic, question):
    """It finds any two texts different, and cannot say which is better."""
    return "first" if "conversation" in question else "different"


def blind_choice(traffic, pair):
    """Return what a careful reviewer makes of a conversation of one turn, from the page alone."""
    shown = (row.shared or row.left for row in (*pair.context, *pair.rows))
    question = next(entry.text for entry in shown if entry and entry.kind == "user")
    expected = right_moves(Step.after(traffic, question))

    def is_right(entries):
        moves = (
            " ".join([entry.tool, *(f"{one.path} {one.value}" for one in entry.arguments)])
            if entry.kind == "call"
            else entry.text or ""
            for entry in entries
            if entry and entry.kind in ("call", "reply")
        )
        return all(meaning(move) in expected for move in moves)

    a, b = is_right(row.left for row in pair.rows), is_right(row.right for row in pair.rows)
    return ("both_fine" if a else "both_wrong") if a == b else "a" if a else "b"
