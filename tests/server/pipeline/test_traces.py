from shadowloop.server.config.root import parse_config
from shadowloop.server.ingest.otlp import LogBatch
from shadowloop.server.ingest.otlp_json import read_json
from shadowloop.server.normalize.span_reader import SpanReader
from shadowloop.server.pipeline.traces import Trace
from tests.support import otlp


class CountingReader(SpanReader):
    reads = 0

    def normalize(self, span, received_ns):
        self.reads += 1
        return super().normalize(span, received_ns)


def test_a_span_is_read_again_once_for_all_its_logs():
    records = [
        {
            "traceId": otlp.TRACE,
            "spanId": f"{1:016x}",
            "timeUnixNano": number,
            "eventName": "gen_ai.user.message",
            "body": otlp.any_value({"content": f"message {number}"}),
        }
        for number in range(1, 201)
    ]
    spans = read_json(otlp.request(otlp.span(1, 0, 0, 1, otlp.chat())))
    logs = read_json({"resourceLogs": [{"scopeLogs": [{"logRecords": records}]}]}, kind=LogBatch)
    trace, reader = Trace(otlp.TRACE), CountingReader(parse_config({}), keep_prompts=False)

    for fact in [*spans.facts(), *logs.facts()]:
        trace.add(fact, reader)

    assert trace.runs[0].steps[0].turn == 200
    assert reader.reads == 2
