import base64
import contextlib
import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, Span

from shadowloop.records.errors import InputError
from shadowloop.server.ingest.otlp import read_protobuf
from shadowloop.server.ingest.otlp_json import read_json
from tests.support import otlp

SPAN = otlp.span(
    0xAB, 0xCD, 1, 2, {"count": 5}, kind=3, links=[{"traceId": "cd" * 16, "spanId": "ef" * 8}]
)


def b64(text):
    return base64.b64encode(bytes.fromhex(text)).decode()


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"traceId": SPAN["traceId"].upper(), "spanId": SPAN["spanId"].upper()},
        {
            "startTimeUnixNano": otlp.START_NS + 10**9,
            "attributes": [{"key": "count", "value": {"intValue": 5}}],
        },
        {"fieldFromTheFuture": {"a": 1}},
        {key: b64(SPAN[key]) for key in ("traceId", "spanId", "parentSpanId")}
        | {"kind": "SPAN_KIND_CLIENT"},
    ],
    ids=["specification", "upper case", "numbers", "unknown field", "protobuf's own"],
)
@pytest.mark.parametrize("outer", ["resourceSpans", "batches"])
def test_each_spelling_of_json_gives_the_same_span(change, outer):
    [fact] = read_json({outer: otlp.request(SPAN | change)["resourceSpans"]}).facts()

    span = Span.FromString(fact.body)
    assert (fact.trace_id, span.span_id.hex(), span.parent_span_id.hex()) == (
        "ab" * 16,
        "00000000000000ab",
        "00000000000000cd",
    )
    assert (span.start_time_unix_nano, span.kind) == (otlp.START_NS + 10**9, Span.SPAN_KIND_CLIENT)
    assert (span.attributes[0].value.int_value, span.links[0].span_id.hex()) == (5, "ef" * 8)
    assert (
        ResourceSpans.FromString(fact.envelope).resource.attributes[0].value.string_value == "shop"
    )


@pytest.mark.parametrize(
    "bad",
    [
        SPAN | {"traceId": "abc"},
        SPAN | {"spanId": "00" * 8},
        SPAN | {"endTimeUnixNano": "soon"},
        SPAN | {"endTimeUnixNano": str(2**63)},
        7,
    ],
)
def test_a_bad_span_in_json_spoils_no_other(bad):
    batch = read_json(otlp.request(bad, SPAN))
    assert (len(batch.facts()), batch.rejected.total()) == (1, 1)


def field(number, content):
    assert len(content) < 128
    return bytes([number << 3 | 2, len(content)]) + content


def test_a_protobuf_span_is_kept_byte_for_byte_and_a_bad_one_spoils_no_other():
    good = (
        Span(trace_id=b"t" * 16, span_id=b"s" * 8, name="a role").SerializeToString()
        + b"\xf8\x07\x01"
    )
    not_utf8 = good + field(5, b"\xff")

    batch = read_protobuf(field(1, field(2, field(2, not_utf8) + field(2, good))))

    assert [fact.body for fact in batch.facts()] == [good]
    assert batch.rejected == {"the span is not valid protobuf, or is over 100 levels deep": 1}


KEYS = st.sampled_from(
    [
        "resourceSpans",
        "scopeSpans",
        "spans",
        "resource",
        "scope",
        "attributes",
        "links",
        "value",
        "key",
        "spanId",
        "status",
        "kind",
    ]
)
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@given(JUNK, KEYS, st.binary(max_size=40))
def test_junk_is_refused_or_counted_and_never_crashes(junk, key, raw):
    batch = read_json(otlp.request(SPAN | {key: junk}))
    assert len(batch.facts()) + batch.rejected.total() == 1
    for document in (junk, {"resourceSpans": [{key: junk, "scopeSpans": [{key: junk}]}]}):
        with contextlib.suppress(InputError):
            assert read_json(document).facts() == []
    with contextlib.suppress(InputError):
        assert read_protobuf(raw).facts() == []


@pytest.mark.parametrize("name", ["crewai.jsonl.gz", "vercel.jsonl.gz", "adk-from-tempo.json"])
def test_real_exports_are_read_whole(data, name):
    content = (data / "otlp" / name).read_bytes()
    documents = gzip.decompress(content).splitlines() if name.endswith(".gz") else [content]
    batches = [read_json(json.loads(document)) for document in documents]

    spans = {
        (fact.trace_id, Span.FromString(fact.body).span_id)
        for batch in batches
        for fact in batch.facts()
    }
    assert (
        len(spans)
        == json.loads((data / "expected.json").read_text())["otlp"][name]["distinct_spans"]
    )
    assert not any(batch.rejected for batch in batches)
