"""What real transcripts lack to stand for production: times, usage, and shadows."""

import json
import random
from collections import defaultdict

from shadowloop.server.facts.outcomes import Outcome
from shadowloop.server.pipeline.assembler import locate_traces
from shadowloop.server.pipeline.traces import load_traces
from tests.support.chats import usage

_SECOND_NS = 10**9


def metered(transcript, start_s, chance):
    """With a time on each message, and usage on each of the agent's, in step with the text."""
    messages, at_s, tokens = [], start_s, 0
    for message in transcript["messages"]:
        own = len(json.dumps(message)) // 4
        at_s += chance.uniform(0.1, 3)
        used = {"usage": usage(tokens, own)} if message["role"] == "assistant" else {}
        messages.append({**message, **used, "timestamp": at_s})
        tokens += own
    return {**transcript, "messages": messages}


def add_shadows(workspace, runs, differing, definition="first"):
    """Step-mode shadows of these rows of `runs`.

    `differing` names each candidate, with the share of its steps that take the decision of another
    of the agent's steps. A tenth as many fail.
    """
    chance, traces, decisions = random.Random(0), {}, defaultdict(list)
    load_traces(
        workspace.warehouse,
        locate_traces(workspace.warehouse, [row["trace_id"] for row in runs]),
        traces,
    )
    mirrored = [run for row in runs for run in traces[row["trace_id"]].runs]
    for run in mirrored:
        decisions[run.agent] += [step.decision for step in run.steps]

    def outcome(run, step, candidate, share):
        draw = chance.random()
        decision = chance.choice(decisions[run.agent]) if draw < share else step.decision
        has_failed = draw < share / 10
        cost_usd = step.cost_usd and step.cost_usd * chance.uniform(0.5, 1.1)
        return Outcome(
            run_id=run.run_id,
            step_id=step.step_id,
            candidate=candidate,
            definition=definition,
            worker="test",
            result="failed" if has_failed else "answered",
            reason=chance.choice(["HTTP 500", "timed out"]) if has_failed else None,
            started_ns=run.ended_ns + _SECOND_NS,
            ended_ns=run.ended_ns + int(chance.uniform(1.1, 4) * _SECOND_NS),
            model=step.model,
            text="" if has_failed else decision.text,
            requests=() if has_failed else decision.requests,
            usage=step.usage,
            cost_usd=cost_usd,
            charged_usd=cost_usd or 0.0,
        )

    workspace.commit(
        [
            outcome(run, step, candidate, share).as_fact(run.trace_id, run.conversation_id)
            for run in mirrored
            for step in run.steps
            for candidate, share in differing.items()
        ]
    )
