"""Disk for one run with ten times the steps. Its spans repeat the history, and take a hundred."""

import random
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.ingest import folder_bytes, send, stored_steps
from benchmarks.workload import Transcript, record, requests
from tests.support.processes import Serve

SHORT, LONG = 50, 500


def measure(transcripts: Sequence[Transcript]) -> dict[str, float]:
    """Each step arrives in a request of its own, as from a slow agent. That is the worst case."""
    figures = {}
    for steps in (SHORT, LONG):
        bodies, _ = requests(next(record([_long_run(transcripts[0], steps)])), size=3)
        with tempfile.TemporaryDirectory() as scratch:
            store = Path(scratch) / "store"
            with Serve(store) as server:
                send(server.url, bodies, senders=1)
                if stored_steps(store) != steps:
                    raise RuntimeError("the views do not hold every step that was sent")
            figures[f"{steps} steps, OTLP, kB"] = sum(map(len, bodies)) / 1e3
            figures[f"{steps} steps, store, kB"] = folder_bytes(store) / 1e3
    for what in ("OTLP", "store"):
        figures[f"ratio, {what}"] = (
            figures[f"{LONG} steps, {what}, kB"] / figures[f"{SHORT} steps, {what}, kB"]
        )
    return figures


def _long_run(like: Transcript, steps: int) -> Transcript:
    """Its results are random, so that compression cannot hide a history that is stored twice."""
    chance = random.Random(0)
    messages: list[dict[str, Any]] = [{"role": "user", "content": "Read every page."}]
    for page in range(steps):
        function = {"name": "read_page", "arguments": f'{{"page": {page}}}'}
        call = {"id": f"call_{page}", "type": "function", "function": function}
        messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
        messages.append(
            {"role": "tool", "tool_call_id": call["id"], "content": chance.randbytes(400).hex()}
        )
    return {**like, "messages": messages}
