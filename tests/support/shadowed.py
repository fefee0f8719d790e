"""Live conversations with their shadows' outcomes, put straight into a store."""

import json
from dataclasses import dataclass

from shadowloop.records.base import derive_id
from shadowloop.records.messages import ToolRequest, Usage
from shadowloop.records.runs import Finding, TurnCall, TurnStep, TurnTrace
from shadowloop.server.facts.outcomes import Outcome
from tests.support import otlp

START_S = otlp.START_NS / 1e9
TURN_S = 10
REPLY = "done"
PRIVATE = "4111 Elm Street"
READ, WRITE, HANDOFF = ("get_order", {}), ("refund", {"to": PRIVATE}), ("escalate", {})
OTHER_WRITE = ("refund", {"to": "elsewhere"})
AGENT = """
[prices."gpt-4o"]
input = 1000
output = 1000

[agents.support]
reference = "v1"
read_tools = ["get_*"]
handoff_tools = ["escalate"]
"""
_STEP_ID = f"{2:016x}"


@dataclass(frozen=True)
class Answer:
    """The reference's steps cost $0.01 and take a second too."""

    calls: tuple = ()
    result: str = "answered"
    rules: tuple = ()
    cost_usd: float = 0.01
    seconds: float = 1.0
    text: str = ""
    redraws: tuple = ()


@dataclass(frozen=True)
class Turn:
    """A run of one step. A side whose answer is None has no outcome yet."""

    calls: tuple = ()
    candidate: Answer | None = None
    control: Answer | None = None


def agreed(*calls, control=False):
    return Turn(calls, Answer(calls), Answer(calls) if control else None)


def add_conversations(
    workspace, conversations, mode="run", start_s=0, ids=True, definition=None, name="chat"
):
    """Each is a list of turns. They begin a second apart, with `TURN_S` between their turns."""
    spans, placed = [], []
    for number, turns in enumerate(conversations):
        chat = f"{name}-{start_s}-{number}"
        for position, turn in enumerate(turns):
            trace = derive_id(chat, str(position)).ljust(32, "0")
            at_s = start_s + number + position * TURN_S
            spans += _spans(trace, chat if ids else None, turn.calls, at_s)
            placed.append((trace, chat if ids else None, turn, at_s))
    workspace.add_spans(*spans)

    run_ids = dict(workspace.rows("SELECT trace_id, run_id FROM runs WHERE source = 'live'"))
    definitions = {
        "v1": _definition(workspace, "v1"),
        "v2": definition or _definition(workspace, "v2"),
    }
    facts = [
        _outcome(run_ids[trace], side, definitions[side], answer, mode, at_s).as_fact(trace, chat)
        for trace, chat, turn, at_s in placed
        for side, answer in (("v2", turn.candidate), ("v1", turn.control))
        if answer
    ]
    if facts:
        workspace.commit(facts)


def _definition(workspace, name):
    agent = workspace.warehouse.config.agent("support")
    configured = agent.control[0] if name == "v1" and agent.control else agent.candidates.get(name)
    return configured.definition if configured else "unconfigured"


def _spans(trace, chat, calls, at_s):
    parts = [
        part for index, call in enumerate(calls) for part in otlp.asks(*call, f"c{index}")["parts"]
    ]
    reply = {"role": "assistant", "parts": parts} if parts else otlp.text("assistant", REPLY)
    asked = otlp.chat([otlp.text("user", f"{PRIVATE} {trace}")], reply, tokens=(9, 1))
    tools = [
        otlp.span(
            3 + index, 1, at_s + 1, at_s + 2, otlp.tool(*call, "ok", f"c{index}"), trace=trace
        )
        for index, call in enumerate(calls)
    ]
    return [
        otlp.span(1, None, at_s, at_s + 2, otlp.agent(conversation=chat), trace=trace),
        otlp.span(2, 1, at_s, at_s + 1, asked, trace=trace),
        *tools,
    ]


def _outcome(run_id, name, definition, answer, mode, at_s):
    started_ns = otlp.START_NS + (at_s + 2) * 10**9
    ended_ns = started_ns + int(answer.seconds * 10**9)
    calls = [(tool, json.dumps(arguments)) for tool, arguments in answer.calls]
    if mode == "step":
        requests = tuple(ToolRequest(None, *call) for call in calls)
        played = {"requests": requests, "usage": Usage(9, 1), "cost_usd": answer.cost_usd}
    else:
        step = TurnStep("new", started_ns, ended_ns, Usage(9, 1), cost_usd=answer.cost_usd)
        play = TurnTrace(
            step_ids=(_STEP_ID,),
            steps=(step,),
            calls=tuple(TurnCall(1, *call, "stand_in") for call in calls),
            findings=tuple(Finding(1, rule, PRIVATE) for rule in answer.rules),
        )
        played = {"play": play}
    return Outcome(
        run_id=run_id,
        step_id=_STEP_ID,
        candidate=name,
        definition=definition,
        worker="test",
        result=answer.result,
        text=answer.text or (REPLY if answer.result == "answered" and not calls else ""),
        redraws=[
            _outcome(run_id, name, definition, redraw, mode, at_s) for redraw in answer.redraws
        ],
        started_ns=started_ns,
        ended_ns=ended_ns,
        **played,
    )
