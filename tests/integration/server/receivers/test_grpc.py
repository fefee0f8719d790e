import re

import grpc
import pytest
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider

import shadowloop as sl
from tests.support.chats import says, user
from tests.support.loops import scripted
from tests.support.processes import Serve

EXPORT = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"


def test_the_grpc_exporter_is_acknowledged_only_for_what_survives_a_kill(workspace):
    with Serve(workspace.store.root, "--grpc-port", 0) as server:
        address = "127.0.0.1:" + re.search(r"gRPC on port (\d+)", server.log)[1]
        exporter = OTLPSpanExporter(address, insecure=True, compression=grpc.Compression.Gzip)
        sl.configure(exporter=exporter, tracer_provider=TracerProvider(shutdown_on_exit=False))
        past_grpcs_default_limit = "x" * 5_000_000
        sl.agent(lambda: scripted(says("ok"))([user(past_grpcs_default_limit)]), name="support")()
        assert sl.flush(60)

        with grpc.insecure_channel(address) as channel, pytest.raises(grpc.RpcError) as refusal:
            channel.unary_unary(EXPORT)(b"\xff\xff")
        assert refusal.value.code() is grpc.StatusCode.INVALID_ARGUMENT
        exporter.shutdown()
        server.kill()

    assert workspace.rows("SELECT agent, steps, complete FROM runs") == [("support", 1, True)]
