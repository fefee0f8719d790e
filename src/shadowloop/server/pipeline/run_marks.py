"""A run's marks: short texts for what its user met, which the alerts and drift count.

| mark                | the run                                                   |
| `replied`           | ended with a message of the model that calls no tool      |
| `refusal`, `empty`  | and that message refuses, or says nothing                 |
| `called:TOOL`       | called the tool                                           |
| `failed:PLACE`      | had an error in `run`, in `model` or in `tool:TOOL`       |
| `raised:KIND:PLACE` | and that error was of this class, or of none that is known |

A mark holds the names of tools and of error classes, and never recorded text.
"""

import re
from collections.abc import Iterator

from shadowloop.records.messages import Reasoning, Text
from shadowloop.records.runs import RAISED, Run
from shadowloop.rules.breakers.replies import finish_rule
from shadowloop.rules.comparison.prose import is_refusal

REPLIED, REFUSAL, EMPTY = "replied", "refusal", "empty"
CALLED, FAILED, RAISED_KIND = "called:", "failed:", "raised:"
RUN, MODEL, TOOL = "run", "model", "tool:"

_MAX_SEARCHED = 2000
_LEADING_CLASS = re.compile(r"(?:\w+\.)*((?:[A-Z]+[a-z0-9]+){2,6}+|Exception)(?=: |\(|$)")
_ERROR_CLASS = re.compile(r"\b[A-Z]\w{1,60}(?:Error|Exception)\b")


def run_marks(run: Run) -> tuple[list[str], int | None]:
    """Return a run's marks, and the characters in its reply if that is an ordinary one."""
    marks = {CALLED + call.tool for call in run.calls}
    for place, kind in _errors(run):
        marks |= {FAILED + place, f"{RAISED_KIND}{kind}:{place}"}
    reply_marks, length = _reply(run)
    return sorted(marks.union(reply_marks)), length


def error_kind(text: str | None) -> str:
    """Return the class that an error's text or traceback names, or "" if it names none."""
    if leading := _LEADING_CLASS.match((text or "")[:100]):
        return leading[1]
    return _named_class(text)


def _named_class(text: str | None) -> str:
    named: list[str] = _ERROR_CLASS.findall((text or "")[-_MAX_SEARCHED:])
    return named[-1] if named else ""


def _errors(run: Run) -> Iterator[tuple[str, str]]:
    """Yield the place and the kind of each error. A call that was blocked is none."""
    if run.status == "error":
        yield RUN, error_kind(run.error)
    for step in run.steps:
        if step.error and step.error not in ("cancelled", "tripped", "paused"):
            yield MODEL, error_kind(step.error)
    for call in run.calls:
        if call.failed and call.executed is not False:
            has_class = (call.result_type or "").startswith(RAISED)
            name = (call.result_type or "").removeprefix(RAISED).rpartition(".")[2]
            is_class = has_class and name.isidentifier()
            # A result may begin with a name that only looks like a class, such as a user's.
            yield TOOL + call.tool, name if is_class else _named_class(call.result)


def _reply(run: Run) -> tuple[tuple[str, ...], int | None]:
    last = next((step for step in reversed(run.steps) if not step.in_tool), None)
    if last is None or not run.complete:
        return (), None
    if finish_rule(last.finish_reason) == "filtered_reply":
        return (REPLIED, REFUSAL), None
    if run.status != "ok" or last.error or last.decision is None or last.decision.requests:
        return (), None
    if reply := last.reply:
        return ((REPLIED, REFUSAL), None) if is_refusal(reply) else ((REPLIED,), len(reply))
    is_empty = all(isinstance(part, (Text, Reasoning)) for part in last.decision.parts)
    return (REPLIED, EMPTY) if is_empty else (REPLIED,), None
