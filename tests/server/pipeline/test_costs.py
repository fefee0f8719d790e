"""What a call costs, on each path by which it can arrive. The amounts are worked out by hand."""

import json

import pytest
from langchain_core.caches import InMemoryCache
from langchain_openai import ChatOpenAI

import shadowloop as sl
from shadowloop.formats.streaming import StreamedReply
from shadowloop.integrations.langchain.formats import read_reply
from shadowloop.server.shadowing.backfill import backfill
from tests.support import otlp
from tests.support.chats import says, transcript, user
from tests.support.model_server import Raw
from tests.support.workspace import NO_DEFAULTS

SONNET = "claude-sonnet-4-5"  # $3 a million in, $3.75 or $6 written, $0.30 read, $15 out
PLAIN = {"prompt_tokens": 1_000, "completion_tokens": 100}
CLAUDE = {"input_tokens": 1_000, "output_tokens": 100}
FOR_AN_HOUR = {
    **CLAUDE,
    "cache_creation_input_tokens": 10_000,
    "cache_creation": {"ephemeral_1h_input_tokens": 10_000},
}


def chat(model="gpt-4o", usage=PLAIN, **more):
    choice = {"index": 0, "message": says("Done."), "finish_reason": "stop"}
    return {"id": "c", "model": model, "choices": [choice], "usage": usage, **more}


def claude(usage, model=SONNET):
    content = [{"type": "text", "text": "Done."}]
    return {
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": content,
        "usage": usage,
    }


def response(*output, **more):
    body = {"object": "response", "status": "completed", "model": "gpt-4o", "usage": CLAUDE}
    return {**body, "output": list(output), **more}


def search(number, action="search", kind="web_search_call"):
    return {"type": kind, "id": f"s{number}", "status": "completed", "action": {"type": action}}


def gemini(**usage):
    candidate = {"content": {"role": "model", "parts": [{"text": "Done."}]}, "finishReason": "STOP"}
    counts = {"promptTokenCount": 1_000, "candidatesTokenCount": 100, **usage}
    return {
        "candidates": [candidate],
        "modelVersion": "gemini-3-flash-preview",
        "usageMetadata": counts,
    }


def audio(tokens):
    return [{"modality": "AUDIO", "tokenCount": tokens}]


ROUTED = {"cost": 0.02, "cost_details": {"upstream_inference_cost": 0.02}, "is_byok": False}
OWN_KEY = {"cost": 0.001, "cost_details": {"upstream_inference_cost": 0.02}, "is_byok": True}
COMPACTION = {"type": "compaction", "input_tokens": 50_000, "output_tokens": 1_000}
ADVISOR = {**CLAUDE, "type": "advisor_message", "model": "claude-opus-4-5"}
RESPONSES = {
    "flex": (chat("gpt-5.1", service_tier="flex"), 0.001125),
    "unknown tier": (chat(service_tier="scale"), None),
    "routed": (chat("openrouter/auto", PLAIN | ROUTED), 0.02),
    "own key": (chat(usage=PLAIN | OWN_KEY), 0.021),
    "own key, fee alone": (chat(usage=PLAIN | {"cost": 0, "is_byok": True}), 0.0035),
    "no number": (chat(usage=PLAIN | {"cost": -1}), 0.0035),
    "xAI": (chat("grok", PLAIN | {"cost_in_usd_ticks": 10**8}), 0.01),
    "one hour": (claude(FOR_AN_HOUR), 0.0645),
    "Claude's search": (claude(CLAUDE | {"server_tool_use": {"web_search_requests": 2}}), 0.0245),
    "US only": (claude(CLAUDE | {"inference_geo": "us"}, "claude-sonnet-4-6"), 0.00495),
    "compaction": (claude(CLAUDE | {"iterations": [COMPACTION, CLAUDE]}), 0.0045 + 0.165),
    "advisor": (claude(CLAUDE | {"iterations": [ADVISOR]}), 0.0045 + 0.0075),
    "searches": (
        response(search(1), search(2, "open_page"), search(3, kind="file_search_call")),
        0.0035 + 0.01 + 0.0025,
    ),
    "image": (
        response(
            search(1, "open_page"),
            tool_usage={"image_gen": {"input_tokens": 100, "output_tokens": 1_000}},
        ),
        0.0035 + 0.0005 + 0.04,
    ),
    "cached audio": (
        gemini(
            promptTokensDetails=audio(600),
            cachedContentTokenCount=500,
            cacheTokensDetails=audio(400),
        ),
        (300 * 0.5 + 200 * 1 + 100 * 0.05 + 400 * 0.1 + 100 * 3) / 1e6,
    ),
    "Vertex's priority": (gemini(trafficType="ON_DEMAND_PRIORITY"), 0.0008 * 1.8),
    "Bedrock's flex": (
        {
            "output": {"message": {"role": "assistant", "content": [{"text": "Done."}]}},
            "stopReason": "end_turn",
            "usage": {"inputTokens": 1_000, "outputTokens": 100},
            "serviceTier": {"type": "flex"},
            "trace": {"promptRouter": {"invokedModelId": "us.amazon.nova-pro-v1:0"}},
        },
        0.00112 / 2,
    ),
}


def by_name(workspace):
    return dict(workspace.rows("SELECT agent, cost_usd FROM runs"))


def test_the_sdk_records_all_that_a_response_is_billed_by(recording):
    recording.configure(capture_content=False)
    for name, (body, _) in RESPONSES.items():
        ask = sl.model(lambda messages, body=body: body)
        sl.agent(lambda ask=ask: ask([user("Hi")]), name=name)()
    expected = {name: usd for name, (_, usd) in RESPONSES.items()}
    assert by_name(recording.store()) == pytest.approx(expected)


def vercel(provider, model, metadata, **usage):
    return {
        "ai.operationId": "ai.generateText.doGenerate",
        "ai.model.provider": provider,
        "ai.response.providerMetadata": json.dumps(metadata),
        **otlp.chat(tokens=(usage.pop("given", 1_000), 100), model=model),
        **{f"ai.usage.{name}": value for name, value in usage.items()},
    }


def openinference(model, **more):
    counts = {"llm.token_count.prompt": 1_000, "llm.token_count.completion": 100}
    return {"openinference.span.kind": "LLM", "llm.model_name": model, **counts, **more}


def conventions(more, model="gpt-4o"):
    return otlp.chat(tokens=(1_000, 100), model=model) | more


VERSION_6 = {"inputTokenDetails.noCacheTokens": 1_000, "inputTokenDetails.cacheWriteTokens": 400}
SPANS = {
    "asked for flex": (conventions({"openai.request.service_tier": "flex"}), 0.0035),
    "LiteLLM": (openinference("gpt-4o", **{"llm.cost.total": 0.5}), 0.5),
    "whole response": (
        openinference(
            SONNET,
            **{
                "output.mime_type": "application/json",
                "output.value": json.dumps(claude(FOR_AN_HOUR)),
            },
        ),
        0.0645,
    ),
    "cache in the total": (openinference(SONNET, **{"llm.token_count.total": 9_000}), 0.0045),
    "Logfire's raw": (conventions({"gen_ai.usage.raw": json.dumps(PLAIN | ROUTED)}), 0.02),
    "an estimate": (conventions({"operation.cost": 0.5}), 0.0035),
    "only an estimate": (conventions({"operation.cost": 0.5}, "ours"), 0.5),
    "no estimate": (conventions({"operation.cost": 0.0}, "ours"), None),
    "a gateway's": (
        conventions({"operation.cost": 0.5, "gen_ai.provider.name": "openrouter"}),
        0.5,
    ),
    "old OpenLLMetry": (
        conventions({"gen_ai.usage.cache_creation_input_tokens": 400}, SONNET),
        0.0045 + 0.0003,
    ),
    "Vercel 5": (vercel("anthropic.messages", SONNET, {}, cachedInputTokens=500), 0.0045 + 0.00015),
    "Vercel 6": (vercel("anthropic.messages", SONNET, {}, given=1_400, **VERSION_6), 0.006),
    "Vercel's tier": (
        vercel("openai.chat", "gpt-5.1", {"openai": {"serviceTier": "flex"}}),
        0.001125,
    ),
    "Vercel's gateway": (vercel("gateway", "a/b", {"gateway": {"cost": "0.25"}}), 0.25),
}


def test_other_instrumentations_give_the_same_bill(workspace):
    for number, (name, (attributes, _)) in enumerate(SPANS.items(), 1):
        workspace.add_spans(otlp.span(1, 0, 0, 1, attributes, trace=f"{number:032x}"), service=name)
    assert by_name(workspace) == pytest.approx({name: usd for name, (_, usd) in SPANS.items()})


def test_a_logged_message_may_hold_any_apis_usage(workspace):
    beside = {
        "chat": {"usage": PLAIN, "service_tier": "flex"},
        "gemini": {"usage": {"promptTokenCount": 1_000, "candidatesTokenCount": 100}},
        "compacted": {"usage": CLAUDE | {"iterations": [COMPACTION]}},
        "bedrock": {"usage": {"inputTokens": 1_000, "outputTokens": 100}},
    }
    workspace.add_transcripts(
        *(
            {"agent": name, "model": "gpt-5.1", "messages": [user("Hi"), says("Done.") | more]}
            for name, more in beside.items()
        )
    )
    expected = {"chat": 0.001125, "gemini": 0.00225, "bedrock": 0.00225, "compacted": 0.07475}
    assert by_name(workspace) == pytest.approx(expected)


def test_a_stream_keeps_its_tier_and_its_stated_cost():
    streamed = StreamedReply()
    streamed.add({"choices": [{"delta": {"content": "Hi"}}], "service_tier": "flex"})
    streamed.add({"choices": [], "usage": PLAIN | ROUTED})
    assert (streamed.reply.usage.service_tier, streamed.reply.usage.stated_usd) == ("flex", 0.02)


def test_an_answer_from_langchains_cache_is_free(models):
    models.answer = lambda body: Raw(200, json.dumps(chat(usage=PLAIN | ROUTED)).encode())
    model = ChatOpenAI(base_url=models.url, api_key="key", cache=InMemoryCache())
    assert [read_reply(model.invoke("Hi")).usage.stated_usd for _ in range(2)] == [0.02, 0]


@pytest.mark.parametrize("body", [chat("ours", PLAIN | ROUTED), chat(service_tier="scale")])
def test_max_cost_usd_counts_stated_costs_and_unknown_tiers(recording, body):
    ask = sl.model(lambda messages: body)

    @sl.agent(breaker=sl.Breaker(max_cost_usd=0.003))
    def support():
        ask([user("One")])
        ask([user("Two")])

    with pytest.raises(sl.BreakerTripped, match="max_cost_usd"):
        support()


@pytest.mark.parametrize(
    ("body", "headers", "usd"),
    [
        (chat("alias"), {"x-litellm-response-cost": "0.04"}, 0.04),
        (chat("gpt-4o"), {"x-litellm-response-cost": "0.0"}, 0.0035),
        (chat("gpt-5.1", service_tier="flex"), {}, 0.001125),
    ],
)
def test_a_candidate_is_charged_what_its_answer_cost(workspace, models, caplog, body, headers, usd):
    models.answer = lambda _: Raw(200, json.dumps(body).encode(), headers)
    workspace.configure(
        f'{NO_DEFAULTS}[agents.support.candidates.mini]\nmodel = "alias"\nbase_url = "{models.url}"'
    )
    workspace.add_transcripts(transcript())
    backfill(workspace.warehouse, "support", "mini")
    [outcome] = workspace.outcomes()
    assert (outcome.cost_usd, outcome.charged_usd) == pytest.approx((usd, usd))
    assert "no known price" not in caplog.text


@pytest.mark.parametrize(
    "block",
    [
        {"type": "image", "data": "A" * 80_000, "mimeType": "image/png"},
        {"type": "media", "data": "A" * 80_000},
        {"image": {"format": "png", "source": {"bytes": "A" * 80_000}}},
    ],
)
def test_an_image_in_a_tools_result_is_not_counted_as_text(workspace, block):
    result = {"type": "tool_call_response", "id": "call_1", "response": [{"text": "Here"}, block]}
    prompt = [otlp.text("user", "Look"), otlp.asks("look", {}), {"role": "tool", "parts": [result]}]
    workspace.add_spans(otlp.span(1, 0, 0, 1, otlp.chat(prompt, otlp.text("assistant", "Fine"))))
    assert workspace.value("SELECT context_tokens FROM steps") < 100
