import logging

import pytest
from opentelemetry.exporter.otlp.proto.common._log_encoder import encode_logs
from opentelemetry.sdk._logs import LoggerProvider, LoggingHandler
from opentelemetry.sdk._logs.export import InMemoryLogRecordExporter, SimpleLogRecordProcessor

import shadowloop as sl
from shadowloop.server.ingest.otlp import LogBatch, read_protobuf
from tests.support.chats import calls, says
from tests.support.loops import loop, scripted


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_personal_data_in_the_applications_log_is_found_and_not_stored(recording):
    exporter, provider = InMemoryLogRecordExporter(), LoggerProvider(shutdown_on_exit=False)
    provider.add_log_record_processor(SimpleLogRecordProcessor(exporter))
    log = logging.Logger("shop")
    log.addHandler(LoggingHandler(logger_provider=provider))

    def notify(order):
        log.warning("order %s", order, extra={"to": "buyer@example.com"} if order == 2 else {})

    model = scripted(calls(("notify", {"order": 1})), calls(("notify", {"order": 2})), says("Bye."))
    sl.agent(loop)(model, {"notify": sl.tool(notify)})
    log.warning("outside any run: buyer@example.com")
    batch = read_protobuf(encode_logs(exporter.get_finished_logs()).SerializeToString(), LogBatch)
    recording.workspace.commit(batch.facts() * 2)

    assert recording.rows(
        "SELECT step, detail, split_part(evidence->>'logged_in', ':', 1) FROM findings"
    ) == [(2, "a log record holds personal data: email", "notify")]
    assert batch.rejected.total() == 2
    assert [b"buyer" in fact.body or b"order" in fact.body for fact in batch.facts()] == [False]
