"""A step's CPU time under the SDK, its peers and bare OpenTelemetry spans, export included.

Each has a process of its own. They take turns at a few conversations, so that a change in the
machine's speed meets them all. Each round starts new processes, so that no cache knows the text.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.figures import Figure
from benchmarks.peers.environments import python_with
from benchmarks.sdk_player import Conversation
from benchmarks.sdk_sink import Sink, listening
from benchmarks.workload import Transcript
from tests.support.playback import as_sent, completion

ROUNDS = 3
AT_A_TIME = 10  # conversations between flushes, whose spans fit in every SDK's queue

_LOGFIRE, _OPENINFERENCE = "logfire==6.2.0", "openinference-instrumentation==0.1.86"
PEERS = {
    "langfuse": "langfuse==5.3.0",
    "logfire": _LOGFIRE,
    "logfire_unscrubbed": _LOGFIRE,
    "mlflow": "mlflow-tracing==3.19.0",
    "openinference": _OPENINFERENCE,
    "openinference_plain": _OPENINFERENCE,
}
_OURS = {"bare": Path(sys.executable), "shadowloop": Path(sys.executable)}


class Cost(NamedTuple):
    """CPU microseconds a step."""

    caller: float
    total: float


def measure(transcripts: Sequence[Transcript]) -> Iterator[Figure]:
    pythons = _OURS | {name: _python_with(requirement) for name, requirement in PEERS.items()}
    rounds = _rounds(pythons, [as_conversation(transcript) for transcript in transcripts])
    for name, part in itertools.product(("bare", *PEERS), Cost._fields):
        at_most = 1.2 if (name, part) == ("bare", "caller") else None
        yield _median(rounds, part, [name], f"{part}, against {name}, µs", at_most)
    yield _median(rounds, "caller", PEERS, "caller, against the best peer, µs", at_most=0.5)
    yield _median(rounds, "total", PEERS, "total, against the best peer, µs", at_most=0.75)

    others = {
        "a run a turn, ": [
            as_conversation(transcript, run_a_turn=True) for transcript in transcripts
        ],
        "50 steps, ": [_long_run(transcripts[start:], 50) for start in range(0, 50, 5)],
        "500 steps, ": [_long_run(transcripts, 500)],
    }
    for label, conversations in others.items():
        rounds = _rounds(_OURS, conversations)
        for part in Cost._fields:
            yield _median(rounds, part, ["bare"], f"{label}{part}, against bare, µs")


def as_conversation(transcript: Transcript, *, run_a_turn: bool = False) -> Conversation:
    recorded = transcript["messages"]
    results = (message["content"] for message in recorded if message["role"] == "tool")
    runs: list[list[Any]] = [[]]
    for position, message in enumerate(recorded):
        if message["role"] == "user" and run_a_turn and runs[-1]:
            runs.append([])
        if message["role"] == "assistant":
            asked = [call["function"] for call in message.get("tool_calls") or ()]
            calls = [(call["name"], json.loads(call["arguments"]), next(results)) for call in asked]
            response = completion(message, transcript["model"])
            runs[-1].append({"position": position, "response": response, "calls": calls})
    return {
        "id": f"{transcript['case']}-{transcript.get('trial')}",
        "model": transcript["model"],
        "tools": transcript["tools"],
        "messages": [as_sent(message) for message in recorded],
        "runs": [steps for steps in runs if steps],
    }


def _long_run(transcripts: Sequence[Transcript], steps: int) -> Conversation:
    """The transcripts one after another, under the first one's system prompt."""
    first, *others = transcripts
    later = [message for transcript in others for message in transcript["messages"][1:]]
    whole = as_conversation({**first, "messages": first["messages"] + later})
    played = whole["runs"][0][:steps]
    return {**whole, "messages": whole["messages"][: played[-1]["position"]], "runs": [played]}


def _python_with(requirement: str) -> Path:
    """All run on the same release of OpenTelemetry, which is much of what is timed."""
    otel = ("opentelemetry-sdk", "opentelemetry-exporter-otlp-proto-http", "protobuf")
    same = [f"{package}=={version(package)}" for package in otel]
    return python_with(requirement.partition("==")[0], [requirement, *same])


def _median(
    rounds: Sequence[Mapping[str, Cost]],
    part: str,
    others: Iterable[str],
    label: str,
    at_most: float | None = None,
) -> Figure:
    """Of the round whose ratio to the best of the others is the median."""

    def figure(costs: Mapping[str, Cost]) -> Figure:
        best = min(getattr(costs[name], part) for name in others)
        return Figure(label, getattr(costs["shadowloop"], part), against=best, at_most=at_most)

    return sorted(map(figure, rounds), key=lambda measured: measured.judged)[len(rounds) // 2]


def _rounds(
    pythons: Mapping[str, Path], conversations: Sequence[Conversation]
) -> list[dict[str, Cost]]:
    with tempfile.TemporaryDirectory() as folder, listening() as sink:
        path = Path(folder) / "conversations.json"
        path.write_text(json.dumps([*conversations, _WARM_UP]))
        return [_round(pythons, conversations, path, sink) for _ in range(ROUNDS)]


def _round(
    pythons: Mapping[str, Path], conversations: Sequence[Conversation], path: Path, sink: Sink
) -> dict[str, Cost]:
    seconds: dict[str, list[list[float]]] = {name: [] for name in pythons}
    with ExitStack() as stack:
        players = {}
        for name, python in pythons.items():
            players[name] = stack.enter_context(_start(name, python, path, sink))
            _play(name, players[name], [len(conversations)])
            sink.take()
        for start, name in itertools.product(range(0, len(conversations), AT_A_TIME), players):
            some = conversations[start : start + AT_A_TIME]
            seconds[name].append(_play(name, players[name], range(start, start + len(some))))
            _check_delivery(name, some, sink)
    steps = sum(len(run) for conversation in conversations for run in conversation["runs"])
    return {
        name: Cost(*(sum(part) / steps * 1e6 for part in zip(*spent, strict=True)))
        for name, spent in seconds.items()
    }


def _start(name: str, python: Path, path: Path, sink: Sink) -> "subprocess.Popen[str]":
    """It gets no variable or folder in which an SDK could find someone's real account."""
    places = [str(Path(__file__).parents[1]), *(sys.path if name in _OURS else ())]
    return subprocess.Popen(
        [python, "-m", "benchmarks.sdk_player", name, sink.url, path],
        cwd=path.parent,
        env={"HOME": str(path.parent), "PYTHONPATH": os.pathsep.join(places)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def _play(name: str, player: "subprocess.Popen[str]", numbers: Iterable[int]) -> list[float]:
    print(json.dumps(list(numbers)), file=player.stdin, flush=True)
    answer = player.stdout.readline()
    if not answer:
        raise RuntimeError(f"the process of {name} ended; its error is above")
    return json.loads(answer)


def _check_delivery(name: str, conversations: Sequence[Conversation], sink: Sink) -> None:
    """A peer has no span for the step itself."""
    runs = [(conversation, run) for conversation in conversations for run in conversation["runs"]]
    steps = [(conversation, step) for conversation, run in runs for step in run]
    spans_a_step = 2 if name in _OURS else 1
    expected = len(runs) + sum(spans_a_step + len(step["calls"]) for _, step in steps)
    prompts = (
        message
        for conversation, step in steps
        for message in conversation["messages"][: step["position"]]
    )
    content = sum(len(message.get("content") or "") for message in prompts)
    spans = sink.take()
    size = sum(span.ByteSize() for span in spans)
    # Logfire leaves out any text that holds a word like "auth", as a system prompt often does.
    least = content // 4 if name == "logfire" else content
    if len(spans) != expected or size < least:
        raise RuntimeError(
            f"{name} delivered {len(spans)} of {expected} spans, in {size} bytes, "
            f"for prompts of {content} characters"
        )


# For the imports and the connection that a first call makes.
_WARM_UP = as_conversation(
    {
        "case": "warm-up",
        "model": "model",
        "tools": [],
        "messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}],
    }
)
