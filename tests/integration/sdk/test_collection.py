"""The garbage collector ends abandoned runs at any moment, in the middle of other runs."""

import subprocess
import sys

# In a process of its own, because the fault reads freed memory.
SCRIPT = """
import contextvars, gc
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
import shadowloop as sl

exporter, provider = InMemorySpanExporter(), TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
variable = contextvars.ContextVar("variable")
chat = sl.model(lambda messages: "hello")

@sl.agent
def generates():
    yield from "ab"

@sl.agent
async def generates_async():
    yield "a"

returns_a_stream = sl.agent(lambda: (letter for letter in "ab"))
returns_a_map = sl.agent(lambda: map(str, "ab"))

def begun(stream):
    next(stream)
    return stream

def begun_async(stream):
    list(stream.asend(None))
    return stream

def read(stream):
    list(stream)
    return stream

@sl.agent
def live(leave, allocations):
    gc.collect(0)
    cycle = [contextvars.Context().run(leave)]
    cycle.append(cycle)
    del cycle
    gc.set_threshold(gc.get_count()[0] + allocations)
    tokens = [variable.set(number) for number in range(10)]
    gc.set_threshold(700)
    contextvars.copy_context().run(chat, [{"role": "user", "content": "hi"}])

for leave in (
    lambda: begun(generates()),
    lambda: begun_async(generates_async()),
    lambda: begun(returns_a_stream()),
    lambda: read(returns_a_stream()),
    returns_a_map,
):
    for allocations in range(1, 21):
        contextvars.Context().run(live, leave, allocations)
gc.collect()
runs = [span for span in exporter.get_finished_spans() if span.name == "invoke_agent live"]
print([span.attributes["shadowloop.run.steps"] for span in runs].count(1), sl.stats().errors)
"""


def test_collecting_an_abandoned_stream_leaves_the_interrupted_run_whole():
    ran = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=False
    )

    assert (ran.stdout, ran.stderr, ran.returncode) == ("100 0\n", "", 0)
