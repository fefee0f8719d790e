"""OpenInference's real instrumentation of the clients of Bedrock, Anthropic and Gemini."""

import json
from contextlib import contextmanager

import boto3
from google import genai
from openinference.instrumentation.anthropic import AnthropicInstrumentor
from openinference.instrumentation.bedrock import BedrockInstrumentor
from openinference.instrumentation.google_genai import GoogleGenAIInstrumentor
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from shadowloop.formats import apis
from shadowloop.server.ingest.otlp import read_protobuf
from shadowloop.server.normalize.span_reader import SpanReader
from shadowloop.server.normalize.spans import ModelSpan, decode_span
from tests.support.model_server import Raw

SCHEMA = {"type": "object", "properties": {"id": {"type": "string"}}, "required": ["id"]}


@contextmanager
def recorded(instrumentor, workspace):
    """Yields a list, which afterwards holds the prompt of each call."""
    exporter, provider, prompts = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False), []
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    instrumentor.instrument(tracer_provider=provider)
    try:
        with provider.get_tracer("shop").start_as_current_span("POST /chat"):
            yield prompts
    finally:
        instrumentor.uninstrument()
    facts = read_protobuf(encode_spans(exporter.get_finished_spans()).SerializeToString()).facts()
    workspace.commit(facts)
    reader = SpanReader(workspace.warehouse.config, keep_prompts=True)
    details = (reader.normalize(decode_span(fact), 1).detail for fact in facts)
    prompts += [detail.prompt for detail in details if isinstance(detail, ModelSpan)]


def answer_with(models, *bodies):
    models.answer_in_turn(*(Raw(200, json.dumps(body).encode()) for body in bodies))


def asked_again(prompt, model):
    assert prompt.gap is None
    return apis.dump_request(prompt.api, prompt, model).body


def test_converse_has_no_false_finding_and_is_asked_again_as_it_was(workspace, models):
    model = "us.anthropic.claude-haiku-4-5-20251001-v1:0"
    call = {"toolUse": {"toolUseId": "t1", "name": "get_order", "input": {"id": "A17"}}}
    result = {"toolResult": {"toolUseId": "t1", "content": [{"text": "Lost"}], "status": "error"}}
    history = [
        {"role": "user", "content": [{"text": "Where is A17?"}]},
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [result]},
    ]
    used = {"usage": {"inputTokens": 100, "outputTokens": 10, "totalTokens": 110}}
    replies = history[1], {"role": "assistant", "content": [{"text": "I do not know."}]}
    answer_with(models, *({"output": {"message": reply}, **used} for reply in replies))

    with recorded(BedrockInstrumentor(), workspace) as prompts:
        client = boto3.Session("key", "secret", region_name="us-east-1").client(
            "bedrock-runtime", endpoint_url=models.root
        )
        for length in (1, 3):
            client.converse(
                modelId=model,
                system=[{"text": "Be brief."}],
                messages=history[:length],
                inferenceConfig={"maxTokens": 200, "temperature": 0.5},
                additionalModelRequestFields={"top_k": 5},
                toolConfig={
                    "tools": [{"toolSpec": {"name": "get_order", "inputSchema": {"json": SCHEMA}}}]
                },
            )

    assert [asked_again(prompt, model) for prompt in prompts] == models.requests
    assert workspace.rows("SELECT rule FROM findings WHERE rule = 'bad_arguments'") == []
    assert workspace.rows("SELECT tool, result, failed FROM tool_calls") == [
        ("get_order", "Lost", True)
    ]


def test_anthropics_cache_marks_thinking_and_signatures_are_asked_again(workspace, models):
    cached = {"cache_control": {"type": "ephemeral"}}
    thought = {"type": "thinking", "thinking": "Look it up.", "signature": "c2ln"}
    call = {"type": "tool_use", "id": "t1", "name": "get_order", "input": {"id": "A17"}}
    result = {"type": "tool_result", "tool_use_id": "t1", "content": "Shipped", **cached}

    with recorded(AnthropicInstrumentor(), workspace) as prompts:
        models.anthropic().messages.create(
            model="claude-haiku-4-5",
            max_tokens=3000,
            thinking={"type": "enabled", "budget_tokens": 1024},
            system=[{"type": "text", "text": "Be brief.", **cached}],
            tools=[{"name": "get_order", "input_schema": SCHEMA}],
            messages=[
                {"role": "user", "content": "Where is A17?"},
                {"role": "assistant", "content": [thought, call]},
                {"role": "user", "content": [result]},
            ],
        )

    assert [asked_again(prompt, "claude-haiku-4-5") for prompt in prompts] == models.requests


def test_geminis_thinking_and_the_calls_that_its_client_makes_are_read(workspace, models):
    def get_order(id: str) -> str:
        return "Shipped"

    parts = {"functionCall": {"name": "get_order", "args": {"id": "A17"}}}, {"text": "Shipped."}
    replies = [{"candidates": [{"content": {"role": "model", "parts": [part]}}]} for part in parts]
    answer_with(models, replies[1], *replies)

    with recorded(GoogleGenAIInstrumentor(), workspace) as prompts:
        client = genai.Client(api_key="key", http_options={"base_url": models.root})
        for config in ({"thinking_config": {"thinking_budget": 128}}, {"tools": [get_order]}):
            client.models.generate_content(model="gemini-2.5-flash", contents="A17?", config=config)

    assert asked_again(prompts[0], "gemini-2.5-flash") == {
        "contents": [{"role": "user", "parts": [{"text": "A17?"}]}],
        "generationConfig": {"thinkingConfig": {"thinkingBudget": 128}},
    }
    assert "several model calls" in prompts[1].gap
    assert workspace.rows("SELECT step, tool FROM tool_calls") == [(2, "get_order")]
