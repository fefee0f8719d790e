import codecs

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shadowloop.records.errors import InputError
from shadowloop.server.ingest.otlp import SpanBatch
from shadowloop.server.receivers.kafka.consumer import read_message
from shadowloop.server.receivers.kafka.monitoring import lag
from tests.support import otlp, wire
from tests.support.examples import example_count
from tests.support.kafka_ingest import as_json, as_protobuf, run_span


def test_protobuf_whose_length_reads_as_a_brace_is_not_taken_for_json():
    bodies = [as_protobuf(otlp.span(1, 0, 0, 1, name="n" * size)) for size in range(100)]
    assert any(body.startswith(b"\n{") for body in bodies)
    assert {read_message(body, SpanBatch).accepted for body in bodies} == {1}


@pytest.mark.parametrize("before", [b"", b"\n", b" \r\n", codecs.BOM_UTF8])
def test_json_is_known_by_its_first_brace(before):
    assert read_message(before + as_json(run_span(0)), SpanBatch).accepted == 1


@pytest.mark.parametrize("body", [b"", b"{}", b'{"resourceSpans": []}'])
def test_an_empty_request_is_no_poison(body):
    assert read_message(body, SpanBatch).facts() == []


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"hi", "not an OTLP export request"),  # protobuf, of one unknown field
        (as_protobuf(run_span(0))[:-5], "not an OTLP export request"),
        (as_json(run_span(0))[:-5], "not valid JSON"),
        (b'{"resourceMetrics": []}', 'JSON without "resourceSpans"'),
        (as_json({**run_span(0), "traceId": ""}), "none of its spans is valid: the trace id"),
    ],
    ids=range(5),
)
def test_poison_has_a_cause(body, cause):
    with pytest.raises(InputError, match=cause):
        read_message(body, SpanBatch)


def test_a_message_has_the_receivers_limits():
    with pytest.raises(InputError, match="over 64 MiB"):
        read_message(bytes(64 * 2**20 + 1), SpanBatch)
    for body in (wire.request(b"\x12\x00" * 50_001), as_json(*[{}] * 50_001)):
        with pytest.raises(InputError, match="over 50,000 spans"):
            read_message(body, SpanBatch)


@settings(derandomize=True, max_examples=example_count(200), deadline=None)
@given(st.sampled_from([as_json, as_protobuf]), st.integers(0, 400), st.binary(max_size=4))
def test_a_damaged_message_is_read_or_refused_with_a_cause(encode, place, damage):
    body = encode(run_span(0))
    try:
        batch = read_message(body[:place] + damage + body[place + 1 :], SpanBatch)
    except InputError as error:
        assert str(error)
    else:
        assert len(batch.facts()) == batch.accepted <= 1


@pytest.mark.parametrize(
    ("committed", "waiting"), [(None, 20), (-1, 20), (3, 20), (10, 20), (25, 5), (30, 0), (99, 20)]
)
def test_lag_is_what_is_still_to_be_read(committed, waiting):
    assert lag(10, committed, 30) == waiting
