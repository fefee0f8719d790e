"""One support conversation under somebody else's instrumentation: `python -m ... NAME`.

It runs in a process of its own, since instrumentation patches the client for good. The
standard variables say where the model and the collector are.
"""

import importlib
import json
import sys

import openai
from opentelemetry import trace
from opentelemetry._logs import set_logger_provider
from opentelemetry.exporter.otlp.proto.http._log_exporter import OTLPLogExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk._logs import LoggerProvider
from opentelemetry.sdk._logs.export import BatchLogRecordProcessor
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

SYSTEM, QUESTION = "Be brief.", "Where is A17?"
PARAMETERS = {"type": "object", "properties": {"order_id": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "get_order", "parameters": PARAMETERS}}]
INSTRUMENTORS = {
    "openinference": "openinference.instrumentation.openai",
    "openllmetry": "opentelemetry.instrumentation.openai",
    "genai": "opentelemetry.instrumentation.genai.openai",
}


def get_order(order_id: str) -> str:
    return f"{order_id} has shipped"


def plain_loop():
    history = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
    create = openai.OpenAI().chat.completions.create
    with trace.get_tracer("shop").start_as_current_span("POST /chat"):
        while True:
            reply = (
                create(model="gpt-4o", messages=history, tools=TOOLS, temperature=0.5)
                .choices[0]
                .message
            )
            if not reply.tool_calls:
                return
            history.append(reply.model_dump(exclude_none=True))
            for call in reply.tool_calls:
                answer = get_order(**json.loads(call.function.arguments))
                history.append({"role": "tool", "tool_call_id": call.id, "content": answer})


def pydantic_ai_agent():
    from pydantic_ai import Agent, InstrumentationSettings

    Agent.instrument_all(
        InstrumentationSettings(include_content="without content" not in sys.argv[1])
    )
    agent = Agent(
        "openai-chat:gpt-4o",
        name="support",
        instructions=SYSTEM,
        tools=[get_order],
        model_settings={"temperature": 0.5},
    )
    run = agent.run_sync
    if "decorated" in sys.argv[1]:
        import shadowloop as sl

        decorated = Agent(
            "openai-chat:gpt-4o",
            name="support",
            instructions=SYSTEM,
            tools=[sl.tool(get_order, effect="read")],
        )
        run = sl.agent(decorated.run_sync, name="endpoint")
    run(QUESTION)


def strands_agent():
    from strands import Agent, tool
    from strands.models.openai import OpenAIModel

    model = OpenAIModel(model_id="gpt-4o", params={"temperature": 0.5})
    Agent(
        model, name="support", system_prompt=SYSTEM, tools=[tool(get_order)], callback_handler=None
    )(QUESTION)


if __name__ == "__main__":
    provider = TracerProvider(resource=Resource.create({"service.name": "support"}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
    for name in sys.argv[1].split("+"):
        if name in INSTRUMENTORS:
            importlib.import_module(INSTRUMENTORS[name]).OpenAIInstrumentor().instrument()
    logs = LoggerProvider(resource=provider.resource)
    logs.add_log_record_processor(BatchLogRecordProcessor(OTLPLogExporter()))
    set_logger_provider(logs)
    frameworks = {"pydantic-ai": pydantic_ai_agent, "strands": strands_agent}
    next((run for name, run in frameworks.items() if name in sys.argv[1]), plain_loop)()
    provider.shutdown()
    logs.shutdown()
