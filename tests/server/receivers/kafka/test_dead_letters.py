import base64
import gzip
import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shadowloop.records.base import derive_id
from shadowloop.records.errors import InputError, StoreError
from shadowloop.server.facts.outcomes import DEAD_LETTER_REASON, Rejection
from shadowloop.server.ingest.otlp import SpanBatch
from shadowloop.server.receivers.kafka import dead_letters
from shadowloop.server.receivers.kafka.consumer import read_message
from shadowloop.server.receivers.kafka.dead_letters import is_about
from shadowloop.server.storage.fact_writer import FactWriter
from shadowloop.server.storage.state_files import FOREVER, Erased
from tests.support import otlp
from tests.support.commands import output_of
from tests.support.kafka_ingest import as_json, as_protobuf, run_span


def letter(value, *headers):
    return SimpleNamespace(value=value, headers=[("shadowloop.offset", b"17"), *headers])


@given(st.binary(min_size=16, max_size=16), st.binary(max_size=20))
def test_an_erased_trace_is_found_in_a_broken_message_of_any_encoding(trace, garbage):
    erased = Erased("salt", {derive_id("salt", trace.hex()): FOREVER})
    span = otlp.span(1, None, 0, 1, {}, trace=trace.hex())
    in_base64 = {**span, "traceId": base64.b64encode(trace).decode()}

    for body in (as_protobuf(span), as_json(span), as_json(in_base64)):
        assert is_about(letter(body[:-1] + garbage), [], erased)
        assert not is_about(letter(body[:-1] + garbage), [], Erased())


@pytest.mark.parametrize(
    ("found", "goes"),
    [
        (letter(json.dumps({"user": "zoë"}).encode()), True),
        (letter(b"other", ("sender", "zoë".encode())), True),
        (letter(gzip.compress(b"anybody")), True),
        (letter(b"other"), False),
        (letter(b"", ("shadowloop.cause", b"column 17")), False),
    ],
)
def test_a_letter_goes_if_its_content_may_name_the_user(found, goes):
    assert is_about(found, ["zoë", "17"], Erased()) == goes


@pytest.mark.parametrize("wrong", [[{"value": {"intValue": "SECRET"}}], {"SECRET": "SECRET"}])
def test_the_cause_of_a_refusal_names_the_field_and_quotes_no_value(wrong):
    in_resource = otlp.request(run_span(1))
    in_resource["resourceSpans"][0]["resource"] = {"attributes": wrong}
    for body in (as_json({**run_span(1), "attributes": wrong}), json.dumps(in_resource).encode()):
        with pytest.raises(InputError, match="attributes") as refusal:
            read_message(body, SpanBatch)
        assert "SECRET" not in str(refusal.value)


def test_erase_says_so_where_it_has_not_searched_the_dead_letters(workspace, monkeypatch):
    def refuse(*_, **__):
        raise ConnectionError("no way in")

    monkeypatch.setattr(dead_letters, "empty_dead_letters", refuse)
    command = "erase", "--user", "u-17", *workspace.options
    with FactWriter(workspace.store) as writer:
        assert "dead letters" not in output_of(*command, "--kafka", "127.0.0.1:1")
        writer.commit([Rejection(request="r", reason=DEAD_LETTER_REASON, spans=1).as_fact()])

    assert "name the brokers with --kafka" in output_of(*command)
    with pytest.raises(StoreError, match="no way in"):
        output_of(*command, "--kafka", "127.0.0.1:1")
