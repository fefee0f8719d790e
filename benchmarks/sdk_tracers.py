"""The same agent under each SDK, marked as that SDK's manual says, with its defaults.

Each function runs in its own SDK's environment, and so imports that SDK itself.
"""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

Function = Callable[..., Any]


class Tracer(NamedTuple):
    """`agent` and `tool` take a function and its name."""

    agent: Callable[[Function, str], Function]
    model: Callable[[Function], Function]
    tool: Callable[[Function, str], Function]
    flush: Callable[[], object]


def shadowloop(sink: str) -> Tracer:
    import shadowloop as sl

    sl.configure(endpoint=sink)

    def agent(function: Function, name: str) -> Function:
        def annotated(conversation: str) -> Any:
            sl.annotate(conversation=conversation)
            return function(conversation)

        return sl.agent(annotated, name=name, version="v1")

    def flush() -> None:
        if not sl.flush(60) or sl.stats().errors:
            raise RuntimeError(f"the SDK did not record every span: {sl.stats()}")

    return Tracer(agent, sl.model, lambda function, name: sl.tool(function, name=name), flush)


def langfuse(sink: str) -> Tracer:
    from langfuse import Langfuse, observe

    client = Langfuse(public_key="pk-lf-none", secret_key="sk-lf-none", base_url=sink)

    def model(function: Function) -> Function:
        def generation(model: str, messages: list[Any], tools: list[Any]) -> Any:
            client.update_current_generation(model=model)
            return function(model, messages, tools)

        return observe(generation, as_type="generation")

    return Tracer(
        agent=lambda function, name: observe(function, name=name, as_type="agent"),
        model=model,
        tool=lambda function, name: observe(function, name=name, as_type="tool"),
        flush=client.flush,
    )


def logfire(sink: str, **options: Any) -> Tracer:
    os.environ["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"] = f"{sink}/v1/traces"
    import logfire

    logfire.configure(send_to_logfire=False, console=False, metrics=False, **options)

    def instrument(function: Function, name: str = "chat") -> Function:
        return logfire.instrument(name, record_return=True)(function)

    return Tracer(instrument, instrument, instrument, logfire.force_flush)


def logfire_unscrubbed(sink: str) -> Tracer:
    return logfire(sink, scrubbing=False)


def openinference_plain(sink: str) -> Tracer:
    """A model call is one JSON text, in which a back end finds no model and no messages."""
    return _openinference(sink)


def openinference(sink: str) -> Tracer:
    from openinference.instrumentation import (
        get_input_attributes,
        get_llm_attributes,
        get_output_attributes,
    )

    def process_input(model: str, messages: list[Any], tools: list[Any]) -> dict[str, Any]:
        schemas = [{"json_schema": tool} for tool in tools]
        return {
            **get_input_attributes({"model": model, "messages": messages, "tools": tools}),
            **get_llm_attributes(model_name=model, input_messages=messages, tools=schemas),
        }

    def process_output(response: Any) -> dict[str, Any]:
        replies = [choice["message"] for choice in response["choices"]]
        return {**get_output_attributes(response), **get_llm_attributes(output_messages=replies)}

    return _openinference(sink, process_input=process_input, process_output=process_output)


def _openinference(sink: str, **processing: Function) -> Tracer:
    from openinference.instrumentation import TracerProvider
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{sink}/v1/traces")))
    tracer = provider.get_tracer("agent")
    return Tracer(
        agent=lambda function, name: tracer.agent(function, name=name),
        model=lambda function: tracer.llm(function, **processing),
        # Without these two, it would work them out from the function at each call.
        tool=lambda function, name: tracer.tool(
            function, name=name, description=name, parameters={"type": "object"}
        ),
        flush=provider.force_flush,
    )


def mlflow(sink: str) -> Tracer:
    os.environ.update(
        MLFLOW_DISABLE_TELEMETRY="true",
        MLFLOW_TRACKING_URI=sink,  # which it wants to know, but does not use beside OTLP
        MLFLOW_MODEL_CATALOG_URI="",  # or it may download prices
        OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=f"{sink}/v1/traces",
        OTEL_EXPORTER_OTLP_TRACES_PROTOCOL="http/protobuf",
    )
    import mlflow
    from mlflow.tracing.provider import provider

    return Tracer(
        agent=lambda function, name: mlflow.trace(function, name=name, span_type="AGENT"),
        model=lambda function: mlflow.trace(function, span_type="CHAT_MODEL"),
        tool=lambda function, name: mlflow.trace(function, name=name, span_type="TOOL"),
        flush=lambda: provider.get().force_flush(),  # its public flush leaves OTLP out
    )
