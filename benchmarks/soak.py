"""The memory of `serve` and its children under ever new conversations, at half the top rate.

One conversation in a hundred is shadowed.
"""

import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks import gauges, ingest
from benchmarks.figures import Figure
from benchmarks.model import Model
from benchmarks.sending import steadily
from benchmarks.traffic import Traffic
from benchmarks.workload import Transcript
from tests.support.processes import Serve

_PERIODS, _SAMPLES_A_PERIOD = 10, 30
_FLAT_MB_A_MINUTE = 1.0


def measure(transcripts: Sequence[Transcript], minutes: float) -> Iterator[Figure]:
    traffic = Traffic(transcripts)
    rate = ingest.burst(traffic).spans_a_second / 2
    return under_load(traffic, transcripts[0]["agent"], rate, minutes)


def under_load(traffic: Traffic, agent: str, rate: float, minutes: float) -> Iterator[Figure]:
    samples: list[tuple[float, float]] = []
    with tempfile.TemporaryDirectory() as scratch, Model() as model:
        config = Path(scratch) / "shadowloop.toml"
        config.write_text(model.step_candidate(agent) + "sample = 0.01")
        with Serve(Path(scratch) / "store", "--config", config) as server:
            pid, started = server.process.pid, time.monotonic()
            with steadily(server.url, traffic, rate) as sent:
                for period in range(1, _PERIODS + 1):
                    for _ in range(_SAMPLES_A_PERIOD):
                        time.sleep(60 * minutes / _PERIODS / _SAMPLES_A_PERIOD)
                        samples.append(((time.monotonic() - started) / 60, gauges.resident_mb(pid)))
                    usual = statistics.median(mb for _, mb in samples[-_SAMPLES_A_PERIOD:])
                    yield Figure(f"median up to minute {minutes * period / _PERIODS:g}, MB", usual)
            stopped = time.monotonic()
            gauges.check_steps(server.store, sent.laps * traffic.steps_a_lap, config)
            behind_s, peak_mb = time.monotonic() - stopped, gauges.peak_mb(pid)

    yield Figure(
        "load, against half the top rate, spans/s", sent.spans / sent.seconds, against=rate
    )
    yield Figure("spans sent", sent.spans)
    yield Figure("steps shadowed", len(model.arrivals))
    yield Figure("from the last request to a count of every step, s", behind_s)
    yield Figure("peak, MB", max(peak_mb, *(mb for _, mb in samples)), at_most=500)
    # By then the caches are full.
    slope = statistics.linear_regression(*zip(*samples[len(samples) // 2 :], strict=True)).slope
    yield Figure("slope over the second half, MB a minute", slope, at_most=_FLAT_MB_A_MINUTE)
