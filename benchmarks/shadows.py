"""Shadow calls a second to a model that takes a second, against what `concurrency` allows."""

import itertools
import statistics
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from benchmarks.figures import Figure
from benchmarks.model import Model
from benchmarks.sending import send
from benchmarks.traffic import Traffic
from benchmarks.workload import Transcript
from shadowloop.server.config.candidates import Candidate
from tests.support.processes import COMMAND, Serve, eventually

MODEL_S = 1.0
ROUNDS = 12  # of as many calls as the limit, which are timed
LIMITS = {
    "step": (Candidate(model="any").concurrency, 128),
    "run": (Candidate(entry="any:entry").concurrency, 24),
}
_ENTRY = """
import openai

client = openai.OpenAI(base_url="{root}/v1", api_key="none")

def answer(turn):
    messages = [*turn.history, {{"role": "user", "content": turn.message}}]
    reply = client.chat.completions.create(model="gpt-4o-mini", messages=messages)
    return reply.choices[0].message.content
"""


def measure(transcripts: Sequence[Transcript]) -> Iterator[Figure]:
    traffic, agent = Traffic(transcripts), transcripts[0]["agent"]
    for mode, limits in LIMITS.items():
        for limit, how in itertools.product(limits, ("serve", "shadow")):
            with tempfile.TemporaryDirectory() as scratch, Model(MODEL_S) as model:
                config = configure(Path(scratch), agent, model, f"concurrency = {limit}\n", mode)
                # A turn is a few steps, and more are needed while processes start.
                laps = -(-limit * ROUNDS * (3 if mode == "step" else 10) // traffic.steps_a_lap)
                with _shadowing(how, config, agent, mode, traffic, laps):
                    full, rate = _steady_rate(model.arrivals, limit)
            name = f"{how}, {mode} mode, {limit} at once"
            yield Figure(f"{name}, calls/s", rate, against=limit / MODEL_S, at_least=0.9)
            yield Figure("  from the first call until that many are under way, s", full)


def configure(folder: Path, agent: str, model: Model, keys: str, mode: str) -> Path:
    """A candidate that is named for its mode, and asks the model once for a step or a turn."""
    table = model.step_candidate(agent)
    if mode == "run":
        (folder / "candidate.py").write_text(_ENTRY.format(root=model.root))
        table = (
            f'[agents."{agent}".candidates.run]\n'
            f'entry = "candidate:answer"\nallow = ["{model.root}"]\n'
            "max_cost_usd = 0.1\n"  # Each turn under way reserves this much of the budget.
        )
    (folder / "shadowloop.toml").write_text(table + keys)
    return folder / "shadowloop.toml"


@contextmanager
def _shadowing(
    how: str, config: Path, agent: str, mode: str, traffic: Traffic, laps: int
) -> Iterator[None]:
    """The runs come all at once, so work never runs out: to `serve`, or before `shadow` starts."""
    store = config.with_name("store")
    with Serve(store, *(["--config", config] if how == "serve" else [])) as server:
        send(server.url, traffic.bodies(laps))
        if how == "serve":
            yield
            return
    options = ["--store", store, "--config", config, "--agent", agent, "--candidate", mode]
    with subprocess.Popen(
        [*COMMAND, "shadow", "--all", *options], stderr=subprocess.DEVNULL
    ) as command:
        try:
            yield
        finally:
            command.terminate()  # a background job ignores SIGINT


def _steady_rate(arrivals: list[float], limit: int) -> tuple[float, float]:
    """Seconds until every slot was first in use, and calls a second from then on."""
    timed = limit * ROUNDS

    def first_full() -> int | None:
        """The call that fills the last slot. Where none soon does, one well after the start."""
        for at in range(limit - 1, min(len(arrivals), timed + 1)):
            if at == timed or arrivals[at] - arrivals[at - limit + 1] < MODEL_S:
                return at
        return None

    start = eventually(first_full, timeout_s=300, pause_s=0.2)
    end = start + timed
    eventually(lambda: len(arrivals) > end, timeout_s=300, pause_s=0.2)
    cycle_s = statistics.mean(arrivals[at] - arrivals[at - limit] for at in range(start + 1, end))
    return arrivals[start] - arrivals[0], limit / cycle_s
