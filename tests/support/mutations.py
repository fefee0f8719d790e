"""Valid input with a few values made wrong, and the checks that any input must pass."""

import contextlib
import copy
import json
from collections import defaultdict

from shadowloop.records.privacy import Privacy
from shadowloop.rules.masking.masker import Masker
from shadowloop.server.config.root import Config
from shadowloop.server.ingest.masking import mask_facts
from shadowloop.server.normalize.span_reader import SpanReader
from shadowloop.server.pipeline.trace_rows import TraceKeys, TraceTask, assemble_traces
from shadowloop.server.pipeline.traces import Trace

NUMBERS = [
    0,
    -1,
    1.5,
    2**31,
    2**63 - 1,
    -(2**63),
    2**64,
    10**400,
    1e308,
    float("nan"),
    float("inf"),
]
TEXTS = ["", " ", "\0", "²", "\ud83d", "9" * 5000, "1e999", "[" * 2000, "[" * 300 + "]" * 300, "-1"]
WRONG = [None, True, [], {}, [None], [[]], [{}], {"": None}, {"type": []}, *NUMBERS, *TEXTS]
_MASKER = Masker(Privacy(emails=True, phones=True), "key")


def mutated(document, random):
    document = copy.deepcopy(document)
    for _ in range(random.randint(1, 4)):
        places = list(_places(document))
        if places:
            _mutate(*random.choice(places), places, random)
    return document


def _places(value):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from _places(value[key])


def _mutate(parent, key, places, random):
    value, way = parent[key], random.random()
    if isinstance(value, str) and value.startswith(("{", "[")) and way < 0.8:
        with contextlib.suppress(ValueError, RecursionError):
            parent[key] = json.dumps(mutated(json.loads(value), random))
    elif way < 0.2:
        del parent[key]
    elif way < 0.4:
        other, other_key = random.choice(places)
        parent[key] = copy.deepcopy(other[other_key])
    else:
        parent[key] = copy.deepcopy(random.choice(WRONG))


def assemble(facts):
    """Take accepted facts through masking to rows. Returns why any span was unreadable."""
    config, traces = Config(), {}
    reader = SpanReader(config, keep_prompts=True)
    for fact in mask_facts(facts, _MASKER):
        trace = traces.setdefault(fact.trace_id, Trace(fact.trace_id))
        trace.add(fact._replace(received_ns=1_750_000_000 * 10**9), reader)
    outlines = {key: TraceKeys.of(trace) for key, trace in traces.items()}
    assemble_traces(traces, outlines, defaultdict(lambda: TraceTask(1)), config)
    return [reason for trace in traces.values() for reason in trace.unreadable.values()]
