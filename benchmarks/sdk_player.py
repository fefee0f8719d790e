"""One SDK's process: it plays the conversations that each line of stdin names, and times itself.

`python -m benchmarks.sdk_player TRACER SINK CONVERSATIONS.json`. A peer's environment has no
shadowloop, so only `bare` imports it.
"""

import functools
import gc
import json
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from benchmarks import sdk_tracers

# `runs` holds the steps of each run. A step has its `position` in `messages`, the `response`, and
# the tool `calls` that follow it, as name, arguments and result.
Conversation = dict[str, Any]
Play = Callable[[], object]

# With a model that answers at once, a long run's prompts would fill the queue before any export.
_STEPS_BETWEEN_FLUSHES = 100


def player(tracer: sdk_tracers.Tracer, conversations: Sequence[Conversation]) -> list[Play]:
    """For each conversation, a function that plays it. The model and the tools answer at once."""
    answers: deque[Any] = deque()
    waiting: deque[tuple[Conversation, list[Any]]] = deque()

    def chat(model: str, messages: list[Any], tools: list[Any]) -> Any:
        return answers.popleft()

    def tool(**arguments: Any) -> Any:
        return answers.popleft()

    def agent(conversation: str) -> None:
        played, steps = waiting.popleft()
        for number, step in enumerate(steps, 1):
            if number % _STEPS_BETWEEN_FLUSHES == 0:
                tracer.flush()
            answers.append(step["response"])
            history = played["messages"][: step["position"]]
            ask(model=played["model"], messages=history, tools=played["tools"])
            for name, arguments, result in step["calls"]:
                answers.append(result)
                tools[name](**arguments)

    def play(conversation: Conversation) -> None:
        for steps in conversation["runs"]:
            waiting.append((conversation, steps))
            run(conversation["id"])

    steps = [step for conversation in conversations for run in conversation["runs"] for step in run]
    names = {name for step in steps for name, _, _ in step["calls"]}
    tools = {name: tracer.tool(tool, name) for name in names}
    ask, run = tracer.model(chat), tracer.agent(agent, "support")
    return [functools.partial(play, conversation) for conversation in conversations]


def refuse_all_but(sink: str) -> list[str]:
    """Keep this process from any other address. The list gains each attempt."""
    address, attempts = (urlsplit(sink).hostname, urlsplit(sink).port), []

    def audit(event: str, details: tuple[Any, ...]) -> None:
        if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo"):
            asked = details[:2] if event == "socket.getaddrinfo" else details[1]
            if asked != address:
                attempts.append(str(asked))
                raise PermissionError(f"{asked} is not the benchmark's sink")

    sys.addaudithook(audit)
    return attempts


def main(name: str, sink: str, path: str) -> None:
    strays = refuse_all_but(sink)
    conversations = json.loads(Path(path).read_bytes())
    if name == "bare":
        from benchmarks.sdk_baseline import bare_player

        plays, flush = bare_player(sink, conversations)
    else:
        tracer = getattr(sdk_tracers, name)(sink)
        plays, flush = player(tracer, conversations), tracer.flush
    gc.collect()
    gc.freeze()  # or each SDK would pay for going through the workload's own objects
    for line in sys.stdin:
        caller, process = time.thread_time(), time.process_time()
        for number in json.loads(line):
            plays[number]()
        caller = time.thread_time() - caller
        flush()
        process = time.process_time() - process
        if strays:
            raise RuntimeError(f"{name} tried to reach {strays}")
        print(json.dumps([caller, process]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
