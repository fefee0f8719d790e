"""From a run's end to its shadow's first request and to a query that shows it, under load.

The load is half the top rate. The timed runs come beside it, through the SDK as it is by default.
"""

import random
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from opentelemetry.sdk.trace import TracerProvider

import shadowloop as sl
from benchmarks import ingest
from benchmarks.figures import Figure
from benchmarks.model import Model
from benchmarks.sending import steadily
from benchmarks.traffic import Traffic
from benchmarks.workload import Transcript, count_steps
from tests.support.chats import transcript
from tests.support.playback import player, recorded_model
from tests.support.processes import Serve, eventually

PROBES = 40
LEAD_IN_S = 5.0
_PROBE = transcript(("get_order", {"order_id": "A17"}), agent="probe", case=None, model="gpt-4o")
_SHOWN = "SELECT run_id FROM runs WHERE conversation_id = ? AND source = 'live' AND complete"


def measure(transcripts: Sequence[Transcript]) -> Iterator[Figure]:
    traffic = Traffic(transcripts)
    return under_load(traffic, ingest.burst(traffic).spans_a_second / 2)


def under_load(traffic: Traffic, spans_a_second: float) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as scratch, Model() as model:
        config = Path(scratch) / "shadowloop.toml"
        config.write_text(model.step_candidate("probe"))
        with Serve(Path(scratch) / "store", "--config", config) as server:
            sl.configure(endpoint=server.url, tracer_provider=TracerProvider())
            frames = sl.open(server.store, config)
            frames.sql(_SHOWN, ["none"])  # loads DuckDB here before the clock starts
            with steadily(server.url, traffic, spans_a_second) as sent:
                time.sleep(LEAD_IN_S)
                delays = [_probe(f"probe-{number}", frames, model) for number in range(PROBES)]

    yield Figure(
        "load, against half the top rate, spans/s",
        sent.spans / sent.seconds,
        against=spans_a_second,
    )
    names = ("the SDK's export", "the shadow's request", "a query's answer")
    exported, *judged = zip(*delays, strict=True)
    yield Figure(f"to {names[0]}, median s", statistics.median(exported))
    for name, took_s in zip(names[1:], judged, strict=True):
        p95 = statistics.quantiles(took_s, n=20, method="inclusive")[-1]
        yield Figure(f"to {name}, median s", statistics.median(took_s))
        yield Figure(f"to {name}, p95 s", p95, at_most=2)
        yield Figure(f"to {name}, longest s", max(took_s))


def _probe(conversation: str, frames, model: Model) -> tuple[float, float, float]:
    """Seconds until the run is acknowledged, is being shadowed, and has been shown."""
    time.sleep(random.random())  # out of step with every timer
    asked = len(model.arrivals)
    player(_PROBE, recorded_model(_PROBE))(conversation)
    ended = time.monotonic()
    # No query can show it sooner, and one that was asked too soon would delay the next.
    eventually(lambda: not sl.stats().queued, pause_s=0.01)
    exported = time.monotonic()
    eventually(lambda: len(frames.sql(_SHOWN, [conversation])), pause_s=0.05)
    shown = time.monotonic()
    eventually(lambda: len(model.arrivals) >= asked + count_steps([_PROBE]))
    return exported - ended, model.arrivals[asked] - ended, shown - ended
